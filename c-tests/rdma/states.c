/* The state machine, attributes, addresses and connecting. */
#include <unistd.h>

#include "kit.h"

enum {
  TO_INIT = GPURDMA_ATTR_STATE | GPURDMA_ATTR_PKEY_INDEX | GPURDMA_ATTR_PORT | GPURDMA_ATTR_ACCESS,
  TO_RTR = GPURDMA_ATTR_STATE | GPURDMA_ATTR_ROUTE | GPURDMA_ATTR_PATH_MTU | GPURDMA_ATTR_DEST_QP_NUMBER |
           GPURDMA_ATTR_RQ_PSN | GPURDMA_ATTR_MAX_DEST_RD_ATOMIC | GPURDMA_ATTR_MIN_RNR_TIMER,
  TO_RTS = GPURDMA_ATTR_STATE | GPURDMA_ATTR_SQ_PSN | GPURDMA_ATTR_TIMEOUT | GPURDMA_ATTR_RETRY_COUNT |
           GPURDMA_ATTR_RNR_RETRY | GPURDMA_ATTR_MAX_RD_ATOMIC,
};

static gpurdma_qp_attributes by_hand;

/* Opens both ends. `b` is connected, and `a` is in RESET with `by_hand` ready for it. */
static void open_for_modifying(void) {
  a = end_open(0), b = end_open(1);
  a.qp = new_qp(&a, OPTIONS(.tag = 42)), b.qp = new_qp(&b, NULL);
  gpurdma_address ours;
  OK(gpurdma_qp_export(a.qp, &ours));
  OK(gpurdma_qp_connect(b.qp, &ours, ATTRIBUTES(.mask = GPURDMA_ATTR_PATH_MTU, .path_mtu = 512)));
  gpurdma_address_info peer = describe(&a, b.qp);
  by_hand = *ATTRIBUTES(.port = a.info.port, .access = GPURDMA_ACCESS_REMOTE_READ, .route = peer.route,
                        .path_mtu = 512, .dest_qp_number = peer.qp_number, .rq_psn = peer.psn,
                        .sq_psn = describe(&b, a.qp).psn, .max_dest_rd_atomic = 4, .max_rd_atomic = 2,
                        .min_rnr_timer = 9, .timeout = 16, .retry_count = 5, .rnr_retry = 7);
}

static gpurdma_status go(uint32_t state, uint32_t mask, uint32_t *missing, uint32_t *forbidden) {
  by_hand.state = state, by_hand.mask = mask;
  return gpurdma_qp_modify(a.qp, &by_hand, missing, forbidden);
}

static void exchange_a_message(void) {
  OK(gpurdma_qp_receive(b.qp, 70, b.memory.region, 0, 8));
  OK(gpurdma_qp_send(a.qp, 71, a.memory.region, 0, 8));
  EXPECT(b.cq, 70, SUCCESS);
  EXPECT(a.cq, 71, SUCCESS);
}

static void each_state_takes_what_it_should(void) {
  open_for_modifying();
  CHECK(!test_kind() || qp_info(a.qp).kind == test_kind());
  FAILS(gpurdma_qp_receive(a.qp, 1, a.memory.region, 0, 8), WRONG_STATE, "in RESET");
  OK(go(GPURDMA_QP_INIT, TO_INIT, NULL, NULL));
  OK(gpurdma_qp_receive(a.qp, 1, a.memory.region, 0, 8));
  FAILS(gpurdma_qp_send(a.qp, 2, a.memory.region, 0, 8), WRONG_STATE, "in INIT");
  OK(go(GPURDMA_QP_RTR, TO_RTR, NULL, NULL));
  FAILS(gpurdma_qp_send(a.qp, 2, a.memory.region, 0, 8), WRONG_STATE, "in RTR");
  OK(gpurdma_qp_send(b.qp, 3, b.memory.region, 0, 8));
  EXPECT(a.cq, 1, SUCCESS);
  EXPECT(b.cq, 3, SUCCESS);
  OK(go(GPURDMA_QP_RTS, TO_RTS, NULL, NULL));
  exchange_a_message();

  QUERY(gpurdma_qp_attributes, now, gpurdma_qp_query_attributes(a.qp, GPURDMA_ATTR_ALL, &now));
#define KEPT(field) CHECK(now.field == by_hand.field)
  KEPT(state), KEPT(access), KEPT(port), KEPT(path_mtu), KEPT(dest_qp_number), KEPT(timeout),
      KEPT(retry_count);
  KEPT(rnr_retry), KEPT(min_rnr_timer), KEPT(max_rd_atomic), KEPT(max_dest_rd_atomic),
      KEPT(route.source_gid_index);
  CHECK(!memcmp(now.route.gid, by_hand.route.gid, 16) && now.capacity.send_depth == 128);
  close_both();
}

static void a_refusal_names_the_states_and_the_attributes(void) {
  open_for_modifying();
  uint32_t missing = 1, forbidden = 1;
  FAILS(go(GPURDMA_QP_RTS, TO_RTS, &missing, &forbidden), WRONG_STATE, "from RESET to RTS");
  CHECK(!missing && !forbidden);
  OK(go(GPURDMA_QP_INIT, TO_INIT, NULL, NULL));
  uint32_t wrong = (TO_RTR & ~GPURDMA_ATTR_DEST_QP_NUMBER) | GPURDMA_ATTR_TIMEOUT;
  FAILS(go(GPURDMA_QP_RTR, wrong, &missing, &forbidden), INVALID_ARGUMENT, "from INIT to RTR");
  CHECK(strstr(gpurdma_last_error(), "missing: DEST_QP_NUMBER") &&
        strstr(gpurdma_last_error(), "forbidden: TIMEOUT"));
  CHECK(missing == GPURDMA_ATTR_DEST_QP_NUMBER && forbidden == GPURDMA_ATTR_TIMEOUT);
  CHECK(qp_info(a.qp).state == GPURDMA_QP_INIT);
  close_both();
}

static void values_out_of_range_are_refused_with_the_range(void) {
  open_for_modifying();
  gpurdma_qp_attributes good = by_hand;
#define OUT_OF_RANGE(field, value, state, mask, words) \
  by_hand.field = value; \
  FAILS(go(GPURDMA_QP_##state, mask, NULL, NULL), INVALID_ARGUMENT, words); \
  by_hand = good
  OUT_OF_RANGE(port, 0, INIT, TO_INIT, "port is 0; the range is 1 to");
  OUT_OF_RANGE(pkey_index, 1 << 16, INIT, TO_INIT, "pkey_index is 65536; the range is 0 to");
  OK(go(GPURDMA_QP_INIT, TO_INIT, NULL, NULL));
  OUT_OF_RANGE(rq_psn, 1 << 24, RTR, TO_RTR, "the range is 0 to 16777215");
  OUT_OF_RANGE(path_mtu, 1500, RTR, TO_RTR, "256, 512");
  OUT_OF_RANGE(route.hop_limit, 256, RTR, TO_RTR, "hop_limit is 256");
  OK(go(GPURDMA_QP_RTR, TO_RTR, NULL, NULL));
  OUT_OF_RANGE(retry_count, 20, RTS, TO_RTS, "retry_count is 20; the range is 0 to 7");
  OK(go(GPURDMA_QP_RTS, TO_RTS, NULL, NULL));
  close_both();
}

static void an_unreachable_route_names_both_ends(void) {
  open_for_modifying();
  OK(go(GPURDMA_QP_INIT, TO_INIT, NULL, NULL));
  if (a.info.provider == GPURDMA_PROVIDER_SHM || is_soft_roce()) {
    /* From a range for documentation, to which the test's guest has no route. */
    memcpy(by_hand.route.gid, (uint8_t[16]){[10] = 0xff, 0xff, 198, 51, 100, 7}, 16);
    CHECK(go(GPURDMA_QP_RTR, TO_RTR, NULL, NULL) != GPURDMA_OK);
    CHECK(strstr(gpurdma_last_error(), "GID index") && strstr(gpurdma_last_error(), "198.51.100.7"));
    CHECK(qp_info(a.qp).state == GPURDMA_QP_INIT);
  }
  close_both();
}

static void err_flushes_and_reset_starts_afresh(void) {
  open_both(OPTIONS(.receive_depth = 3, .send_depth = 2), NULL);
  for (int round = 0; round < 3; round++) {
    for (int id = 0; id < 3; id++) OK(gpurdma_qp_receive(a.qp, id, a.memory.region, 0, 8));
    for (int id = 10; id < 12; id++) OK(gpurdma_qp_send(a.qp, id, a.memory.region, 0, 8));
    if (round > 0) {
      set_state(a.qp, GPURDMA_QP_ERR);
      uint64_t next[] = {10, 0};
      for (int seen = 0; seen < 5; seen++) {
        gpurdma_completion got;
        OK(gpurdma_cq_wait(a.cq, PATIENCE_MS, 1, &got, NULL));
        CHECK(got.status == GPURDMA_WC_FLUSHED && got.id == next[got.opcode == GPURDMA_WC_RECEIVE]++);
      }
    }
    set_state(a.qp, GPURDMA_QP_RESET);
    set_state(b.qp, GPURDMA_QP_RESET);
    EXPECT_NOTHING(a.cq);
    connect_qps(a.qp, b.qp, NULL);
    exchange_a_message();
  }
  close_both();
}

static void requests_posted_in_err_are_flushed(void) {
  open_both(NULL, NULL);
  set_state(a.qp, GPURDMA_QP_ERR);
  OK(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, 8));
  EXPECT(a.cq, 1, FLUSHED);
  close_both();
}

static void sqd_holds_new_sends_back(void) {
  open_for_modifying();
  OK(go(GPURDMA_QP_INIT, TO_INIT, NULL, NULL));
  OK(go(GPURDMA_QP_RTR, TO_RTR, NULL, NULL));
  OK(go(GPURDMA_QP_RTS, TO_RTS, NULL, NULL));
  exchange_a_message();
  by_hand.notify_drained = 1;
  OK(go(GPURDMA_QP_SQD, GPURDMA_ATTR_STATE | GPURDMA_ATTR_NOTIFY_DRAINED, NULL, NULL));
  gpurdma_nic_event drained = await_event(&a, GPURDMA_EVENT_SQ_DRAINED);
  CHECK(drained.tag == 42 && drained.number == qp_info(a.qp).number && qp_info(a.qp).state == GPURDMA_QP_SQD);
  post(a.qp, request(1, GPURDMA_WR_WRITE, NULL));
  EXPECT_NOTHING(a.cq);
  set_state(a.qp, GPURDMA_QP_RTS);
  post(a.qp, request(2, GPURDMA_WR_WRITE, NULL));
  EXPECT(a.cq, 1, SUCCESS);
  EXPECT(a.cq, 2, SUCCESS);
  close_both();
}

static void a_send_waits_for_the_peer_to_connect(void) {
  open_for_modifying();
  OK(gpurdma_qp_send(b.qp, 1, b.memory.region, 0, 8));
  usleep(100000);
  gpurdma_address peer;
  OK(gpurdma_qp_export(b.qp, &peer));
  OK(go(GPURDMA_QP_INIT, TO_INIT, NULL, NULL));
  OK(gpurdma_qp_receive(a.qp, 2, a.memory.region, 0, 8));
  OK(gpurdma_qp_connect(a.qp, &peer, NULL));
  EXPECT(a.cq, 2, SUCCESS);
  EXPECT(b.cq, 1, SUCCESS);
  close_both();
}

static void a_peer_that_has_gone_is_reported(void) {
  open_both(NULL, ATTRIBUTES(.mask = GPURDMA_ATTR_TIMEOUT, .timeout = 12));
  OK(gpurdma_qp_destroy(b.qp));
  b.qp = NULL;
  OK(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, 8));
  gpurdma_completion lost = EXPECT(a.cq, 1, RETRY_EXCEEDED);
  FAILS(gpurdma_completion_check(&lost), PEER_LOST, "does not answer");
  close_both();
}

static void connect_refuses_what_cannot_work(void) {
  a = end_open(0), b = end_open(1);
  a.qp = new_qp(&a, NULL), b.qp = new_qp(&b, OPTIONS(.qp_type = GPURDMA_QP_UC));
  gpurdma_address own, other, bad;
  OK(gpurdma_qp_export(a.qp, &own));
  OK(gpurdma_qp_export(b.qp, &other));
  FAILS(gpurdma_qp_connect(a.qp, &other, NULL), MISMATCH, "is UC, not RC");
  FAILS(gpurdma_qp_connect(a.qp, NULL, NULL), INVALID_ARGUMENT, "need one");
  FAILS(gpurdma_qp_connect(a.qp, &(gpurdma_address){0}, NULL), FORMAT, "not a queue pair address");
  bad = own, bad.bytes[14] ^= 1;
  FAILS(gpurdma_qp_connect(a.qp, &bad, NULL), FORMAT, "damaged");
  bad = own, bad.bytes[3]++;
  FAILS(gpurdma_qp_connect(a.qp, &bad, NULL), MISMATCH, "version 2");
  FAILS(gpurdma_qp_connect(a.qp, &own, ATTRIBUTES(.mask = GPURDMA_ATTR_RETRY_COUNT, .retry_count = 20)),
        INVALID_ARGUMENT, "0 to 7");
  FAILS(gpurdma_qp_connect(a.qp, &own, ATTRIBUTES(.mask = GPURDMA_ATTR_QKEY)), INVALID_ARGUMENT, "QKEY");
  CHECK(qp_info(a.qp).state == GPURDMA_QP_RESET);
  OK(gpurdma_qp_connect(a.qp, &own, ATTRIBUTES(.mask = GPURDMA_ATTR_ROUTE, .route.traffic_class = 8)));
  QUERY(gpurdma_qp_attributes, now, gpurdma_qp_query_attributes(a.qp, GPURDMA_ATTR_ROUTE, &now));
  CHECK(now.route.traffic_class == 8 && !is_zero(now.route.gid, 16));
  FAILS(gpurdma_qp_connect(a.qp, &own, NULL), WRONG_STATE, "in RTS");
  close_both();
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(each_state_takes_what_it_should),
      CASE(a_refusal_names_the_states_and_the_attributes),
      CASE(values_out_of_range_are_refused_with_the_range),
      CASE(an_unreachable_route_names_both_ends),
      CASE(err_flushes_and_reset_starts_afresh),
      CASE(requests_posted_in_err_are_flushed),
      CASE(sqd_holds_new_sends_back),
      CASE(a_send_waits_for_the_peer_to_connect),
      CASE(a_peer_that_has_gone_is_reported),
      CASE(connect_refuses_what_cannot_work),
  };
  return run_cases(cases, COUNT(cases), argc, argv);
}
