/* Random calls on queue pairs and their regions, and on groups of one rank. */
#include "sequences.h"

enum { BYTES = 64 };

/* Only what is made from one device and domain fits together, so those are seldom replaced. */
static gpurdma_status open_nic(void) {
  if (any(NIC)) return GPURDMA_OK;
  gpurdma_nic_options options = {.struct_size = sizeof options, .timeout_ms = PATIENCE_MS};
  return MAKE(NIC, gpurdma_nic_open, &options);
}

static gpurdma_status create_domain(void) {
  return any(DOMAIN) && below(16) ? GPURDMA_OK : MAKE(DOMAIN, gpurdma_domain_create, any(NIC));
}
static gpurdma_status create_cq(void) { return MAKE(CQ, gpurdma_cq_create, any(NIC), NULL); }
static gpurdma_status create_srq(void) { return MAKE(SRQ, gpurdma_srq_create, any(DOMAIN), NULL); }

static gpurdma_status create_region(void) {
  static char own[BYTES];
  gpurdma_domain *domain = any(DOMAIN);
  switch (below(4)) {
    case 0:
      return MAKE(REGION, gpurdma_region_allocate, domain, any(CONTEXT), BYTES, GPURDMA_ACCESS_ALL);
    case 1:
      return MAKE(REGION, gpurdma_region_register, domain, NULL, own, BYTES, GPURDMA_ACCESS_ALL);
    case 2:
      return MAKE(REGION, gpurdma_region_from_tensor, domain, any(TENSOR), GPURDMA_ACCESS_ALL);
    default:
      return MAKE(REGION, gpurdma_region_from_exchange, domain, any(EXCHANGE), below(2),
                  GPURDMA_SIDE_HOST + below(2), GPURDMA_ACCESS_ALL);
  }
}

static gpurdma_status create_qp(void) {
  gpurdma_qp_options options = {.struct_size = sizeof options,
                                .qp_type = below(4) ? GPURDMA_QP_RC : GPURDMA_QP_UC,
                                .send_depth = 4,
                                .receive_depth = 4,
                                .srq = below(4) ? NULL : any(SRQ)};
  return MAKE(QP, gpurdma_qp_create, any(DOMAIN), any(CQ), &options);
}

static gpurdma_status connect_to(gpurdma_qp *qp, gpurdma_qp *peer) {
  gpurdma_address address;
  gpurdma_status status = gpurdma_qp_export(peer, &address);
  return status ? status : gpurdma_qp_connect(qp, &address, NULL);
}

static gpurdma_status connect_pair(void) {
  gpurdma_qp *one = any(QP), *other = any(QP);
  gpurdma_status status = connect_to(one, other);
  return status || one == other ? status : connect_to(other, one);
}

static gpurdma_status stop_qp(void) {
  gpurdma_qp_attributes attributes = {.struct_size = sizeof attributes,
                                      .mask = GPURDMA_ATTR_STATE,
                                      .state = below(4) ? GPURDMA_QP_RESET : GPURDMA_QP_ERR};
  return gpurdma_qp_modify(any(QP), &attributes, NULL, NULL);
}

static gpurdma_status post_receive(void) { return gpurdma_qp_receive(any(QP), 0, any(REGION), 0, BYTES); }

static gpurdma_status post_send(void) {
  gpurdma_sge buffer;
  gpurdma_region_info remote = {.struct_size = sizeof remote};
  gpurdma_send_request request = {.opcode = below(GPURDMA_WR_FETCH_ADD + 1),
                                  .flags = GPURDMA_SEND_SIGNALED,
                                  .buffers = &buffer,
                                  .buffer_count = 1};
  gpurdma_status status = gpurdma_region_sge(any(REGION), 0, 8, &buffer);
  if (status || (status = gpurdma_region_query(any(REGION), &remote))) return status;
  request.remote_address = (uintptr_t)remote.address;
  request.remote_key = remote.remote_key;
  return gpurdma_qp_post_send(any(QP), &request, 1, NULL);
}

static gpurdma_status poll_cq(void) {
  gpurdma_completion completions[4];
  size_t count;
  return below(4) ? gpurdma_cq_poll(any(CQ), COUNT(completions), completions, &count)
                  : gpurdma_cq_arm(any(CQ), 0);
}

static gpurdma_status join(void) {
  gpurdma_group_options options = {
      .struct_size = sizeof options, .context = any(CONTEXT), .timeout_ms = PATIENCE_MS};
  return MAKE(GROUP, gpurdma_group_join, &options);
}

static gpurdma_payload some_payload(void) {
  if (below(2)) return (gpurdma_payload){.tensor = any(TENSOR)};
  return (gpurdma_payload){.exchange = any(EXCHANGE),
                           .side = GPURDMA_SIDE_HOST + below(2),
                           .dtype = GPURDMA_F32,
                           .count = GPURDMA_COUNT_ALL};
}

static gpurdma_status all_reduce(void) {
  gpurdma_payload input = some_payload(), output = some_payload();
  return MAKE(REQUEST, gpurdma_group_all_reduce, any(GROUP), GPURDMA_REDUCE_SUM, &input,
              below(2) ? &output : NULL);
}

static gpurdma_status send_or_receive(void) {
  gpurdma_payload payload = some_payload();
  return MAKE(REQUEST, (below(2) ? gpurdma_group_send : gpurdma_group_receive), any(GROUP), 0, 0, &payload);
}

static gpurdma_status poll_request(void) { return gpurdma_request_poll(any(REQUEST), &(bool){false}); }

static gpurdma_status cancel_request(void) { return gpurdma_request_cancel(any(REQUEST), &(bool){false}); }

static gpurdma_status create_window(void) {
  gpurdma_payload payload = some_payload();
  return MAKE(WINDOW, gpurdma_window_create, any(GROUP), &payload);
}

static gpurdma_status use_window(void) {
  gpurdma_payload payload = some_payload();
  return below(2) ? MAKE(REQUEST, gpurdma_window_put, any(WINDOW), 0, 0, &payload, &(uint64_t){1})
                  : MAKE(REQUEST, gpurdma_window_get, any(WINDOW), 0, 0, &payload);
}

const action network_actions[] = {ACTION(open_nic),
                                  ACTION(create_domain),
                                  ACTION(create_cq),
                                  ACTION(create_srq),
                                  ACTION(create_region),
                                  ACTION(create_qp),
                                  ACTION(connect_pair),
                                  ACTION(stop_qp),
                                  ACTION(post_receive),
                                  ACTION(post_send),
                                  ACTION(poll_cq),
                                  ACTION(join),
                                  ACTION(all_reduce),
                                  ACTION(send_or_receive),
                                  ACTION(poll_request),
                                  ACTION(cancel_request),
                                  ACTION(create_window),
                                  ACTION(use_window),
                                  {0}};
