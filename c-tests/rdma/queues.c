/* Depths, batches, signaling, waiting and shared receive queues. */
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "kit.h"

static void a_late_receive_gets_the_message_once(void) {
  open_both(NULL, NULL);
  fill(a.memory.bytes, 100, 1);
  OK(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, 100));
  usleep(200000);
  for (int id = 1; id <= 2; id++) OK(gpurdma_qp_receive(b.qp, id, b.memory.region, 0, 100));
  EXPECT(a.cq, 1, SUCCESS);
  CHECK(EXPECT(b.cq, 1, SUCCESS).length == 100 && holds(b.memory.bytes, 100, 1));
  EXPECT_NOTHING(b.cq);
  close_both();
}

static void without_rnr_retries_the_send_fails_and_the_rest_is_flushed(void) {
  open_both(NULL, ATTRIBUTES(.mask = GPURDMA_ATTR_RNR_RETRY, .rnr_retry = 0));
  gpurdma_sge data = part(&a.memory, 0, 8);
  gpurdma_send_request batch[] = {request(1, GPURDMA_WR_SEND, &data), request(2, GPURDMA_WR_SEND, &data),
                                  request(3, GPURDMA_WR_READ, &data)};
  batch[1].flags = 0;
  OK(gpurdma_qp_post_send(a.qp, batch, 3, NULL));
  gpurdma_completion failed = EXPECT(a.cq, 1, RNR_RETRY_EXCEEDED);
  FAILS(gpurdma_completion_check(&failed), NETWORK, "posted no receive");
  CHECK(EXPECT(a.cq, 2, FLUSHED).opcode == GPURDMA_WC_SEND &&
        EXPECT(a.cq, 3, FLUSHED).opcode == GPURDMA_WC_READ);
  await_state(a.qp, GPURDMA_QP_ERR);
  close_both();
}

static void a_completion_queue_cannot_be_overcommitted(void) {
  a = end_open(0);
  gpurdma_cq *small = new_cq(&a, 16);
  gpurdma_qp *first, *second;
  gpurdma_qp_options *deep = OPTIONS(.send_depth = 64, .receive_depth = 64);
  FAILS(gpurdma_qp_create(a.domain, small, deep, &first), LIMIT, "16 entries");
  OK(gpurdma_cq_resize(small, 128));
  OK(gpurdma_qp_create(a.domain, small, deep, &first));
  FAILS(gpurdma_qp_create(a.domain, small, deep, &second), LIMIT, "taken 128");
  FAILS(gpurdma_cq_resize(small, 127), INVALID_ARGUMENT, "128");
  OK(gpurdma_qp_destroy(first));
  OK(gpurdma_qp_create(a.domain, small, deep, &second));
  OK(gpurdma_qp_destroy(second));
  OK(gpurdma_cq_destroy(small));
  end_close(&a);
}

static void a_queue_that_nobody_polls_loses_nothing(void) {
  enum { PAIRS = 5, DEPTH = 64 };
  open_both(NULL, NULL);
  gpurdma_qp *ours[PAIRS], *theirs[PAIRS];
  gpurdma_sge data = part(&a.memory, 0, 8);
  for (int i = 0; i < PAIRS; i++) {
    /* The completion queue grows here, with completions in it. */
    ours[i] = new_qp(&a, OPTIONS(.send_depth = DEPTH));
    connect_qps(ours[i], theirs[i] = new_qp(&b, NULL), NULL);
    for (int n = 0; n < DEPTH; n++) post(ours[i], request(i * DEPTH + n, GPURDMA_WR_WRITE, &data));
    usleep(50000);
    gpurdma_send_request extra = request(0, GPURDMA_WR_WRITE, &data);
    FAILS(gpurdma_qp_post_send(ours[i], &extra, 1, NULL), QUEUE_FULL, "64 requests");
  }
  int next[PAIRS] = {0};
  for (size_t seen = 0, count; seen < PAIRS * DEPTH; seen += count) {
    gpurdma_completion got[50];
    OK(gpurdma_cq_wait(a.cq, PATIENCE_MS, COUNT(got), got, &count));
    for (size_t i = 0; i < count; i++)
      CHECK(!got[i].status && (int)(got[i].id % DEPTH) == next[got[i].id / DEPTH]++);
  }
  EXPECT_NOTHING(a.cq);
  for (int i = 0; i < PAIRS; i++) OK(gpurdma_qp_destroy(ours[i])), OK(gpurdma_qp_destroy(theirs[i]));
  close_both();
}

static void unsignaled_requests_never_jam_the_queue(void) {
  const uint32_t depths[] = {1, 3, 16};
  for (size_t i = 0; i < COUNT(depths); i++) {
    open_both(OPTIONS(.send_depth = depths[i]), NULL);
    size_t total = 10 * depths[i], count;
    fill(a.memory.bytes, total, 2);
    double start = now_ms();
    for (size_t n = 0; n < total; CHECK(now_ms() - start < PATIENCE_MS)) {
      gpurdma_sge byte = part(&a.memory, n, 1);
      gpurdma_send_request write = request(n, GPURDMA_WR_WRITE, &byte);
      write.remote_address += n, write.flags = n == total - 1 ? GPURDMA_SEND_SIGNALED : 0;
      gpurdma_status status = gpurdma_qp_post_send(a.qp, &write, 1, NULL);
      n += status == GPURDMA_OK;
      if (status == GPURDMA_OK) continue;
      FAILS(status, QUEUE_FULL, "unsignaled");
      OK(gpurdma_cq_poll(a.cq, 1, &(gpurdma_completion){0}, &count));
      CHECK(count == 0);
    }
    EXPECT(a.cq, total - 1, SUCCESS);
    CHECK(holds(b.memory.bytes, total, 2));
    close_both();
  }
}

static void signal_all_needs_no_flag(void) {
  open_both(OPTIONS(.flags = GPURDMA_QP_SIGNAL_ALL), NULL);
  gpurdma_sge data = part(&a.memory, 0, 8);
  for (int id = 0; id < 3; id++) {
    gpurdma_send_request write = request(id, GPURDMA_WR_WRITE, &data);
    write.flags = 0;
    post(a.qp, write);
    EXPECT(a.cq, id, SUCCESS);
  }
  close_both();
}

static void a_batch_that_fails_says_how_many_were_posted(void) {
  open_both(OPTIONS(.send_depth = 4, .receive_depth = 2), NULL);
  gpurdma_sge data = part(&a.memory, 0, 8), room = part(&b.memory, 0, 8);
  gpurdma_send_request batch[6];
  for (int i = 0; i < 6; i++) batch[i] = request(i, GPURDMA_WR_WRITE, &data);
  size_t posted = 99;
  OK(gpurdma_qp_post_send(a.qp, NULL, 0, &posted));
  CHECK(posted == 0);
  batch[2].opcode = 77;
  FAILS(gpurdma_qp_post_send(a.qp, batch, 6, &posted), INVALID_ARGUMENT, "request 2 of the batch");
  CHECK(posted == 2);
  batch[2].opcode = GPURDMA_WR_WRITE;
  FAILS(gpurdma_qp_post_send(a.qp, batch + 2, 4, &posted), QUEUE_FULL, "send queue");
  CHECK(posted == 2);
  for (int id = 0; id < 4; id++) EXPECT(a.cq, id, SUCCESS);
  EXPECT_NOTHING(a.cq);

  gpurdma_receive_request receives[] = {
      {0, &room, 1, 0}, {1, NULL, 1, 0}, {2, &room, 1, 0}, {3, &room, 1, 0}};
  FAILS(gpurdma_qp_post_receive(b.qp, receives, 4, &posted), INVALID_ARGUMENT, "request 1 of the batch");
  CHECK(posted == 1);
  FAILS(gpurdma_qp_post_receive(b.qp, receives + 2, 2, &posted), QUEUE_FULL, "receive queue");
  CHECK(posted == 1);
  close_both();
}

static void invalid_requests_are_refused_with_their_cause(void) {
  open_both(OPTIONS(.max_inline = 16, .operations = ~(~0u << 6)), NULL);
  gpurdma_sge word = part(&a.memory, 0, 8), page = part(&a.memory, 0, 4096);
  gpurdma_send_request bad;
#define REFUSED(opcode, buffer, change, code, words) \
  bad = request(0, GPURDMA_WR_##opcode, buffer), change; \
  FAILS(gpurdma_qp_post_send(a.qp, &bad, 1, NULL), code, words)
  REFUSED(SEND, &word, bad.flags = 1 << 20, INVALID_ARGUMENT, "unknown");
  REFUSED(SEND, &word, bad.flags = GPURDMA_SEND_CHECKSUM, UNSUPPORTED, "checksums");
  REFUSED(SEND, &word, bad.buffer_count = 1000, INVALID_ARGUMENT, "1000 buffers");
  REFUSED(SEND, &word, bad.buffers = NULL, INVALID_ARGUMENT, "null");
  REFUSED(SEND, &word, bad.reserved = 1, INVALID_ARGUMENT, "reserved");
  REFUSED(SEND, &page, bad.flags = GPURDMA_SEND_INLINE, INVALID_ARGUMENT, "4096 inline bytes");
  REFUSED(READ, &word, bad.flags = GPURDMA_SEND_INLINE, INVALID_ARGUMENT, "cannot be inline");
  REFUSED(COMPARE_SWAP, &word, bad.remote_address += 4, INVALID_ARGUMENT, "multiple of 8");
  REFUSED(COMPARE_SWAP, &page, bad.id = 0, INVALID_ARGUMENT, "8 bytes");
  REFUSED(FETCH_ADD, &word, bad.id = 0, INVALID_ARGUMENT, "`operations`");
  REFUSED(TSO, &word, bad.id = 0, INVALID_ARGUMENT, "RC queue pairs have no TSO");
  FAILS(gpurdma_qp_send(a.qp, 0, a.memory.region, 1, REGION_BYTES), INVALID_ARGUMENT, "do not fit");
  post(a.qp, request(1, GPURDMA_WR_WRITE, &word));
  EXPECT(a.cq, 1, SUCCESS);
  close_both();
}

static void sends_and_receives_can_complete_apart(void) {
  a = end_open(0), b = end_open(1);
  gpurdma_cq *arrivals = new_cq(&a, 3);
  a.qp = new_qp(&a, OPTIONS(.receive_depth = 3, .receive_cq = arrivals));
  connect_qps(a.qp, b.qp = new_qp(&b, NULL), NULL);
  OK(gpurdma_qp_receive(a.qp, 1, a.memory.region, 0, 8));
  OK(gpurdma_qp_send(b.qp, 2, b.memory.region, 0, 8));
  post(a.qp, request(3, GPURDMA_WR_WRITE, NULL));
  EXPECT(arrivals, 1, SUCCESS);
  EXPECT(a.cq, 3, SUCCESS);
  EXPECT_NOTHING(a.cq);
  OK(gpurdma_cq_destroy(arrivals));
  close_both();
}

static bool wakes(gpurdma_cq *cq, int within_ms) {
  struct pollfd watched = {.events = POLLIN};
  OK(gpurdma_cq_fd(cq, &watched.fd));
  return poll(&watched, 1, within_ms) == 1;
}

static void the_descriptor_wakes_for_what_was_armed(void) {
  open_both(NULL, NULL);
  for (int id = 0; id < 3; id++) OK(gpurdma_qp_receive(b.qp, id, b.memory.region, 0, 8));
  gpurdma_send_request send = request(0, GPURDMA_WR_SEND, NULL);
  OK(gpurdma_cq_arm(b.cq, 0));
  CHECK(!wakes(b.cq, QUIET_MS));
  post(a.qp, send);
  CHECK(wakes(b.cq, PATIENCE_MS));
  EXPECT(b.cq, 0, SUCCESS);
  OK(gpurdma_cq_arm(b.cq, GPURDMA_ARM_SOLICITED_ONLY));
  post(a.qp, send);
  CHECK(!wakes(b.cq, 3 * QUIET_MS));
  send.flags |= GPURDMA_SEND_SOLICITED;
  post(a.qp, send);
  CHECK(wakes(b.cq, PATIENCE_MS));
  EXPECT(b.cq, 1, SUCCESS);
  EXPECT(b.cq, 2, SUCCESS);
  close_both();
}

/* The loop posts either just before it sleeps, or just after it wakes. */
static void the_descriptor_wakes_when_a_full_queue_has_room(void) {
  for (int posts_first = 0; posts_first < 2; posts_first++) {
    open_both(OPTIONS(.send_depth = 4, .receive_depth = 64), NULL);
    gpurdma_send_request send = request(0, GPURDMA_WR_SEND, NULL);
    send.flags = 0;
    for (int round = 0; round < 5; round++) {
      int posted = 0;
      size_t count;
      gpurdma_completion got;
      if (!posts_first) OK(gpurdma_cq_arm(a.cq, 0));
      if (!posts_first) OK(gpurdma_cq_poll(a.cq, 1, &got, &count));
      while (gpurdma_qp_post_send(a.qp, &send, 1, NULL) == GPURDMA_OK) posted++;
      CHECK(posted > 0 && gpurdma_last_status() == GPURDMA_ERROR_QUEUE_FULL);
      for (int i = 0; i < posted; i++) OK(gpurdma_qp_receive(b.qp, 0, b.memory.region, 0, 8));
      for (int i = 0; i < posted; i++) EXPECT(b.cq, 0, SUCCESS);
      usleep(10000);
      if (posts_first) OK(gpurdma_cq_arm(a.cq, 0));
      OK(gpurdma_cq_poll(a.cq, 1, &got, &count));
      CHECK(count == 0 && wakes(a.cq, PATIENCE_MS));
    }
    close_both();
  }
}

/* The pauses let the devices' threads fall asleep, so that posting and polling have to wake them.
 * A cancelled thread would leave AddressSanitizer's marks on its stack, which then trip that itself. */
__attribute__((no_sanitize_address)) static void *exchange_messages_while_cancelled(void *rounds) {
  static gpurdma_completion got;
  static size_t count;
  CHECK(!pthread_cancel(pthread_self()));
  for (; *(int *)rounds < 5; ++*(int *)rounds) {
    for (double start = now_ms(); now_ms() - start < 10;) sched_yield();
    OK(gpurdma_qp_receive(b.qp, 0, b.memory.region, 0, REGION_BYTES));
    OK(gpurdma_qp_send(a.qp, 0, a.memory.region, 0, REGION_BYTES));
    for (int side = 0; side < 2; side++)
      for (count = 0; !count;) OK(gpurdma_cq_poll(side ? b.cq : a.cq, 1, &got, &count));
  }
  pthread_testcancel();
  return NULL;
}

static void posting_and_polling_are_no_cancellation_points(void) {
  open_both(NULL, NULL);
  OK(gpurdma_cq_arm(b.cq, 0));
  pthread_t thread;
  void *result;
  int rounds = 0;
  CHECK(!pthread_create(&thread, NULL, exchange_messages_while_cancelled, &rounds));
  CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && rounds == 5);
  close_both();
}

static void waits_end_at_their_time_out(void) {
  open_both(NULL, NULL);
  gpurdma_completion got;
  gpurdma_nic_event event = {.struct_size = sizeof event};
  FAILS(gpurdma_cq_wait(a.cq, 0, 1, &got, NULL), TIMEOUT, "a completion");
  FAILS(gpurdma_nic_next_event(a.nic, 0, &event), TIMEOUT, "an event");
  double start = now_ms();
  FAILS(gpurdma_cq_wait(a.cq, 50, 1, &got, NULL), TIMEOUT, "50 ms");
  CHECK(now_ms() - start >= 50);
  close_both();
}

static void a_shared_queue_serves_several_queue_pairs(void) {
  a = end_open(0), b = end_open(1);
  gpurdma_srq *srq;
  OK(gpurdma_srq_create(
      b.domain, &(gpurdma_srq_options){.struct_size = sizeof(gpurdma_srq_options), .depth = 4, .tag = 7},
      &srq));
  gpurdma_qp *senders[2], *receivers[2];
  for (int i = 0; i < 2; i++)
    connect_qps(senders[i] = new_qp(&a, NULL), receivers[i] = new_qp(&b, OPTIONS(.srq = srq)), NULL);
  QUERY(gpurdma_cq_info, cq, gpurdma_cq_query(b.cq, &cq));
  CHECK(cq.taken == 2 * 128 + 4);
  FAILS(gpurdma_qp_receive(receivers[0], 0, b.memory.region, 0, 8), INVALID_ARGUMENT, "shared");
  for (int round = 0; round < 3; round++) {
    gpurdma_sge rooms[5];
    gpurdma_receive_request receives[5];
    for (int i = 0; i < 5; i++)
      rooms[i] = part(&b.memory, 100 * i, 100), receives[i] = (gpurdma_receive_request){i, &rooms[i], 1, 0};
    size_t posted;
    FAILS(gpurdma_srq_post_receive(srq, receives, 5, &posted), QUEUE_FULL, "4 requests");
    CHECK(posted == 4);
    OK(gpurdma_srq_set_limit(srq, 2));
    for (int i = 0; i < 4; i++) {
      fill(a.memory.bytes, 100, round + i);
      OK(gpurdma_qp_send(senders[i % 2], i, a.memory.region, 0, 100));
      EXPECT(a.cq, i, SUCCESS);
      CHECK(EXPECT(b.cq, i, SUCCESS).qp_number == qp_info(receivers[i % 2]).number);
      CHECK(holds(b.memory.bytes + 100 * i, 100, round + i));
    }
    struct pollfd events = {.events = POLLIN};
    OK(gpurdma_nic_event_fd(b.nic, &events.fd));
    CHECK(poll(&events, 1, PATIENCE_MS) == 1 && await_event(&b, GPURDMA_EVENT_SRQ_LIMIT).tag == 7);
  }
  OK(gpurdma_srq_destroy(srq));
  for (int i = 0; i < 2; i++) OK(gpurdma_qp_destroy(senders[i])), OK(gpurdma_qp_destroy(receivers[i]));
  close_both();
}

static void a_shared_receive_completes_after_its_queue_pair_has_gone(void) {
  a = end_open(0), b = end_open(1);
  gpurdma_srq *srq;
  OK(gpurdma_srq_create(b.domain, &(gpurdma_srq_options){sizeof(gpurdma_srq_options), .depth = 1}, &srq));
  gpurdma_sge room = part(&b.memory, 0, 8);
  for (uint64_t id = 0; id < 4; id++) {
    gpurdma_qp *sender = new_qp(&a, NULL), *receiver = new_qp(&b, OPTIONS(.srq = srq));
    connect_qps(sender, receiver, NULL);
    OK(gpurdma_srq_post_receive(srq, &(gpurdma_receive_request){id, &room, 1, 0}, 1, NULL));
    OK(gpurdma_qp_send(sender, id, a.memory.region, 0, 8));
    EXPECT(a.cq, id, SUCCESS);
    id % 2 ? set_state(receiver, GPURDMA_QP_RESET) : OK(gpurdma_qp_destroy(receiver));
    EXPECT(b.cq, id, SUCCESS);
    if (id % 2) OK(gpurdma_qp_destroy(receiver));
    OK(gpurdma_qp_destroy(sender));
  }
  OK(gpurdma_srq_destroy(srq));
  close_both();
}

static void destroying_a_queue_pair_spares_its_neighbours(void) {
  open_both(NULL, NULL);
  for (int round = 0; round < 3; round++) {
    gpurdma_qp *ours = new_qp(&a, NULL), *theirs = new_qp(&b, NULL);
    connect_qps(ours, theirs, NULL);
    for (int n = 0; n < 20; n++) post(ours, request(100, GPURDMA_WR_WRITE, NULL));
    post(a.qp, request(round, GPURDMA_WR_WRITE, NULL));
    usleep(30000);
    OK(gpurdma_qp_destroy(ours));
    OK(gpurdma_qp_destroy(theirs));
  }
  for (uint64_t next = 0; next < 3;) {
    gpurdma_completion got;
    OK(gpurdma_cq_wait(a.cq, PATIENCE_MS, 1, &got, NULL));
    CHECK(got.id == 100 || (got.id == next++ && !got.status));
  }
  close_both();
}

static void sizes_past_the_device_are_refused(void) {
  a = end_open(0);
  FAILS(gpurdma_qp_create(a.domain, a.cq, OPTIONS(.send_depth = UINT32_MAX), &a.qp), LIMIT, "send_depth");
  FAILS(gpurdma_qp_create(a.domain, a.cq, OPTIONS(.max_receive_buffers = a.info.max_buffers + 1), &a.qp),
        LIMIT, "allows");
  FAILS(gpurdma_qp_create(a.domain, a.cq, OPTIONS(.max_inline = 1 << 30), &a.qp), LIMIT, "inline");
  FAILS(gpurdma_cq_resize(a.cq, UINT32_MAX), LIMIT, "allows");
  if (!(a.info.capabilities & GPURDMA_CAN_XRC))
    FAILS(gpurdma_qp_create(a.domain, a.cq, OPTIONS(.qp_type = GPURDMA_QP_XRC_SEND), &a.qp), UNSUPPORTED,
          "XRC");
  if (!(a.info.capabilities & GPURDMA_CAN_RAW_PACKET))
    FAILS(gpurdma_qp_create(a.domain, a.cq, OPTIONS(.qp_type = GPURDMA_QP_RAW_PACKET), &a.qp), UNSUPPORTED,
          "raw packet");
  QUERY(gpurdma_cq_info, cq, gpurdma_cq_query(a.cq, &cq));
  CHECK(cq.taken == 0);
  end_close(&a);
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(a_late_receive_gets_the_message_once),
      CASE(without_rnr_retries_the_send_fails_and_the_rest_is_flushed),
      CASE(a_completion_queue_cannot_be_overcommitted),
      CASE(a_queue_that_nobody_polls_loses_nothing),
      CASE(unsignaled_requests_never_jam_the_queue),
      CASE(signal_all_needs_no_flag),
      CASE(a_batch_that_fails_says_how_many_were_posted),
      CASE(invalid_requests_are_refused_with_their_cause),
      CASE(sends_and_receives_can_complete_apart),
      CASE(the_descriptor_wakes_for_what_was_armed),
      CASE(the_descriptor_wakes_when_a_full_queue_has_room),
      CASE(posting_and_polling_are_no_cancellation_points),
      CASE(waits_end_at_their_time_out),
      CASE(a_shared_queue_serves_several_queue_pairs),
      CASE(a_shared_receive_completes_after_its_queue_pair_has_gone),
      CASE(destroying_a_queue_pair_spares_its_neighbours),
      CASE(sizes_past_the_device_are_refused),
  };
  return run_cases(cases, COUNT(cases), argc, argv);
}
