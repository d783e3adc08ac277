/* The stand-in libibverbs: carrying out requests, and completions. */
#include <assert.h>

#include "card.h"

enum { FLUSH = 14, ATOMIC_WRITE = 15, WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };

static void copy(uint64_t to, uint64_t from, size_t count) {
  if (stand_in_card.copy)
    stand_in_card.copy((void *)to, (void *)from, count);
  else
    memcpy((void *)to, (void *)from, count);
}

static void complete(struct ibv_cq *cq, struct ibv_wc completion) {
  completions *queue = (completions *)cq;
  queue->entries[queue->tail++ % RING] = completion;
}

/* Fills the next receive with the request's TSO header, if it has one, and these bytes. */
static void deliver(receives *queue, struct ibv_cq *cq, const struct ibv_send_wr *request, uint64_t from,
                    uint32_t count) {
  assert(queue->head != queue->tail);
  unsigned place = queue->head++ % RING, header = request->opcode == IBV_WR_TSO ? request->tso.hdr_sz : 0;
  if (header) copy(queue->buffers[place].addr, (uintptr_t)request->tso.hdr, header);
  copy(queue->buffers[place].addr + header, from, count);
  complete(cq, (struct ibv_wc){.wr_id = queue->ids[place],
                               .opcode = IBV_WC_RECV,
                               .byte_len = header + count,
                               .wc_flags = request->send_flags & IBV_SEND_IP_CSUM ? IBV_WC_IP_CSUM_OK : 0});
}

static void send_frames(pair *from, const struct ibv_send_wr *request) {
  bool is_cut = request->opcode == IBV_WR_TSO;
  assert(!is_cut || request->tso.hdr_sz <= from->max_tso_header);
  const void *mac = is_cut ? request->tso.hdr : (void *)request->sg_list->addr;
  uint32_t total = request->sg_list->length, step = is_cut ? request->tso.mss : total;
  for (int number = 0; number < MOST_PAIRS; number++) {
    pair *to = pairs[number];
    if (!to || !to->flow.context || memcmp(to->mac, mac, 6)) continue;
    for (uint32_t done = 0; done < total; done += step)
      deliver(&to->waiting, to->qp.recv_cq, request, request->sg_list->addr + done,
              total - done < step ? total - done : step);
  }
}

static int carry_out(pair *from, const struct ibv_send_wr *request) {
  const struct ibv_sge *data = request->sg_list;
  pair *to = pairs[from->attributes.dest_qp_num];
  switch ((int)request->opcode) {
    case IBV_WR_RDMA_WRITE:
      return copy(request->wr.rdma.remote_addr, data->addr, data->length), IBV_WC_RDMA_WRITE;
    case FLUSH:
      return WC_FLUSH;
    case ATOMIC_WRITE:
      return *(uint64_t *)request->wr.atomic.remote_addr = request->wr.atomic.swap, WC_ATOMIC_WRITE;
  }
  if (from->qp.qp_type == IBV_QPT_RAW_PACKET) {
    send_frames(from, request);
  } else if (from->qp.qp_type == IBV_QPT_XRC_SEND) {
    shared_queue *shared = shared_queues[request->qp_type.xrc.remote_srqn];
    assert(to->qp.qp_type == IBV_QPT_XRC_RECV && to->xrcd == shared->xrcd);
    deliver(&shared->waiting, shared->cq, request, data->addr, data->length);
  } else {
    deliver(&to->waiting, to->qp.recv_cq, request, data->addr, data->length);
  }
  return request->opcode == IBV_WR_TSO ? IBV_WC_TSO : IBV_WC_SEND;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
  assert(((pair *)qp)->attributes.qp_state == IBV_QPS_RTS);
  stand_in_card.doorbells++;
  for (; request; request = request->next) {
    if (stand_in_card.refuses_request && !--stand_in_card.refuses_request) return *refused = request, EIO;
    int opcode = carry_out((pair *)qp, request);
    if (request->send_flags & IBV_SEND_SIGNALED)
      complete(qp->send_cq, (struct ibv_wc){.wr_id = request->wr_id, .opcode = opcode});
  }
  return 0;
}

static int enqueue(receives *queue, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
  stand_in_card.doorbells++;
  for (; request; request = request->next) {
    if (stand_in_card.refuses_request && !--stand_in_card.refuses_request) return *refused = request, EIO;
    queue->buffers[queue->tail % RING] = *request->sg_list;
    queue->ids[queue->tail++ % RING] = request->wr_id;
  }
  return 0;
}

static int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
  return enqueue(&((pair *)qp)->waiting, request, refused);
}

static int post_shared(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
  return enqueue(&((shared_queue *)srq)->waiting, request, refused);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out) {
  completions *queue = (completions *)cq;
  int count = 0;
  if (stand_in_card.fails_polls) return -EIO;
  while (count < most && queue->head != queue->tail) out[count++] = queue->entries[queue->head++ % RING];
  return count;
}

static int arm(struct ibv_cq *, int) { return 0; }

void install_data_path(struct ibv_context_ops *ops) {
  *ops = (struct ibv_context_ops){.post_send = post_send,
                                  .post_recv = post_receive,
                                  .post_srq_recv = post_shared,
                                  .poll_cq = poll_cq,
                                  .req_notify_cq = arm};
}

/* The extended calls build a batch, which goes through whole or not at all. */

static struct ibv_send_wr *latest(struct ibv_qp_ex *qp) {
  return &((pair *)qp)->batch[((pair *)qp)->batch_size - 1];
}

static struct ibv_send_wr *add(struct ibv_qp_ex *qp, int opcode, uint64_t operation) {
  assert(((pair *)qp)->operations & operation);
  if (((pair *)qp)->batch_size++) latest(qp)[-1].next = latest(qp);
  *latest(qp) = (struct ibv_send_wr){.wr_id = qp->wr_id, .send_flags = qp->wr_flags, .opcode = opcode};
  return latest(qp);
}

static void start(struct ibv_qp_ex *qp) { ((pair *)qp)->batch_size = 0; }
static void add_send(struct ibv_qp_ex *qp) { add(qp, IBV_WR_SEND, IBV_QP_EX_WITH_SEND); }
static void set_srq(struct ibv_qp_ex *qp, uint32_t number) { latest(qp)->qp_type.xrc.remote_srqn = number; }

static void add_write(struct ibv_qp_ex *qp, uint32_t, uint64_t address) {
  add(qp, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE)->wr.rdma.remote_addr = address;
}

static void add_tso(struct ibv_qp_ex *qp, void *header, uint16_t length, uint16_t segment) {
  struct ibv_send_wr *request = add(qp, IBV_WR_TSO, IBV_QP_EX_WITH_TSO);
  request->tso = (typeof(request->tso)){header, length, segment};
}

static void add_atomic_write(struct ibv_qp_ex *qp, uint32_t, uint64_t address, const void *value) {
  add(qp, ATOMIC_WRITE, WITH_ATOMIC_WRITE)->wr.atomic.remote_addr = address;
  memcpy(&latest(qp)->wr.atomic.swap, value, 8);
}

static void add_flush(struct ibv_qp_ex *qp, uint32_t, uint64_t address, size_t length, uint8_t type,
                      uint8_t level) {
  add(qp, FLUSH, WITH_FLUSH);
  stand_in_card.flush = (typeof(stand_in_card.flush)){address, length, type, level};
}

static void set_buffer(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length) {
  *(latest(qp)->sg_list = &((pair *)qp)->batch_buffers[((pair *)qp)->batch_size - 1]) =
      (struct ibv_sge){address, length, key};
}

static int finish(struct ibv_qp_ex *qp) {
  if (stand_in_card.refuses_request) return stand_in_card.refuses_request = 0, EIO;
  return post_send(&qp->qp_base, ((pair *)qp)->batch, NULL);
}

void install_extended_pair(pair *made) {
  struct ibv_qp_ex *qp = &made->extended;
  qp->wr_start = start, qp->wr_complete = finish, qp->wr_send = add_send, qp->wr_rdma_write = add_write;
  qp->wr_send_tso = add_tso, qp->wr_set_sge = set_buffer, qp->wr_set_xrc_srqn = set_srq;
  made->atomic_write = add_atomic_write, made->flush = add_flush;
}

static struct ibv_wc *current(struct ibv_cq_ex *cq) {
  return &((completions *)cq)->entries[(((completions *)cq)->head - 1) % RING];
}

static int next_poll(struct ibv_cq_ex *cq) {
  struct ibv_wc found;
  int count = poll_cq(ibv_cq_ex_to_cq(cq), 1, &found);
  if (count != 1) return count ? EIO : ENOENT;
  cq->wr_id = found.wr_id, cq->status = found.status;
  return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *) { return next_poll(cq); }
static void end_poll(struct ibv_cq_ex *) {}
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return current(cq)->opcode; }
static uint32_t read_length(struct ibv_cq_ex *cq) { return current(cq)->byte_len; }
static unsigned read_flags(struct ibv_cq_ex *cq) { return current(cq)->wc_flags; }
static uint64_t read_clock(struct ibv_cq_ex *cq) { return 1000 + ((completions *)cq)->head; }
static uint32_t zero_word(struct ibv_cq_ex *) { return 0; }
static uint8_t zero_byte(struct ibv_cq_ex *) { return 0; }

void install_extended_cq(struct ibv_cq_ex *cq) {
  cq->start_poll = start_poll, cq->next_poll = next_poll, cq->end_poll = end_poll,
  cq->read_opcode = read_opcode;
  cq->read_byte_len = read_length, cq->read_wc_flags = read_flags, cq->read_completion_ts = read_clock;
  cq->read_qp_num = cq->read_src_qp = cq->read_slid = cq->read_imm_data = zero_word;
  cq->read_sl = cq->read_dlid_path_bits = zero_byte;
}
