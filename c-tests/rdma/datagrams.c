/* The unreliable types: UD and UC. */
#include "kit.h"

enum { GRH = GPURDMA_GRH_BYTES };

static void datagram(const end *from, gpurdma_ah *ah, uint32_t number, uint32_t qkey, int seed) {
  fill(from->memory.bytes + 8192, 100, seed);
  gpurdma_sge data = part(&from->memory, 8192, 100);
  gpurdma_send_request send = request(5, GPURDMA_WR_SEND_IMMEDIATE, &data);
  send.ah = ah, send.remote_number = number, send.remote_qkey = qkey, send.immediate = seed;
  post(from->qp, send);
  EXPECT(from->cq, 5, SUCCESS);
}

static gpurdma_completion arrival(const end *at, int seed) {
  gpurdma_completion got = EXPECT(at->cq, 6, SUCCESS);
  CHECK(got.length == GRH + 100 && got.immediate == (uint32_t)seed &&
        holds(at->memory.bytes + GRH, 100, seed));
  return got;
}

static void await_one(const end *at) { OK(gpurdma_qp_receive(at->qp, 6, at->memory.region, 0, GRH + 4096)); }

static void open_unconnected(uint32_t qkey) {
  a = end_open(0), b = end_open(1);
  a.qp = new_qp(&a, OPTIONS(.qp_type = GPURDMA_QP_UD)), b.qp = new_qp(&b, OPTIONS(.qp_type = GPURDMA_QP_UD));
  OK(gpurdma_qp_connect(a.qp, NULL, NULL));
  OK(gpurdma_qp_connect(b.qp, NULL, ATTRIBUTES(.mask = GPURDMA_ATTR_QKEY, .qkey = qkey)));
}

static void a_datagram_tells_the_way_back(void) {
  open_unconnected(77);
  gpurdma_address_info peer = describe(&a, b.qp);
  CHECK(peer.qkey == 77);
  gpurdma_ah *there, *back;
  OK(gpurdma_ah_create(a.domain, &peer.route, &there));
  await_one(&a), await_one(&b);
  datagram(&a, there, peer.qp_number, peer.qkey, 1);
  gpurdma_completion got = arrival(&b, 1);
  CHECK(got.source_qp_number == qp_info(a.qp).number);
  OK(gpurdma_ah_create_reply(b.domain, &got, b.memory.bytes, &back));
  datagram(&b, back, got.source_qp_number, GPURDMA_DEFAULT_QKEY, 2);
  arrival(&a, 2);

  gpurdma_send_request bad = request(0, GPURDMA_WR_SEND, NULL);
  FAILS(gpurdma_qp_post_send(a.qp, &bad, 1, NULL), INVALID_ARGUMENT, "needs `ah`");
  bad.ah = back;
  FAILS(gpurdma_qp_post_send(a.qp, &bad, 1, NULL), INVALID_ARGUMENT, "another protection domain");
  OK(gpurdma_ah_destroy(back));
  FAILS(gpurdma_qp_post_send(a.qp, &bad, 1, NULL), INVALID_HANDLE, "destroyed");
  OK(gpurdma_ah_destroy(there));
  close_both();
}

static void a_wrong_qkey_or_no_receive_drops_it(void) {
  open_unconnected(77);
  gpurdma_address_info peer = describe(&a, b.qp);
  gpurdma_ah *there;
  OK(gpurdma_ah_create(a.domain, &peer.route, &there));
  datagram(&a, there, peer.qp_number, 77, 1);
  EXPECT_NOTHING(b.cq);
  await_one(&b);
  datagram(&a, there, peer.qp_number, 78, 2);
  datagram(&a, there, peer.qp_number, 77, 3);
  arrival(&b, 3);
  OK(gpurdma_ah_destroy(there));
  close_both();
}

static void a_connected_ud_pair_needs_no_address_handle(void) {
  open_both(OPTIONS(.qp_type = GPURDMA_QP_UD), NULL);
  uint32_t mtu = describe(&a, b.qp).mtu;
  await_one(&b);
  FAILS(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, mtu + 1), LIMIT, "MTU");
  fill(a.memory.bytes, mtu, 4);
  OK(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, mtu));
  CHECK(EXPECT(b.cq, 6, SUCCESS).length == GRH + mtu && holds(b.memory.bytes + GRH, mtu, 4));
  gpurdma_send_request write = request(0, GPURDMA_WR_WRITE, NULL);
  FAILS(gpurdma_qp_post_send(a.qp, &write, 1, NULL), INVALID_ARGUMENT, "UD queue pairs have no WRITE");
  close_both();
}

static void uc_drops_what_it_cannot_deliver_and_goes_on(void) {
  open_both(OPTIONS(.qp_type = GPURDMA_QP_UC), NULL);
  fill(a.memory.bytes, 200, 5);
  gpurdma_sge data = part(&a.memory, 0, 8);
  gpurdma_send_request write = request(2, GPURDMA_WR_WRITE, &data), read = request(0, GPURDMA_WR_READ, &data);
  FAILS(gpurdma_qp_post_send(a.qp, &read, 1, NULL), INVALID_ARGUMENT, "UC queue pairs have no READ");
  write.remote_key ^= 1;
  OK(gpurdma_qp_send(a.qp, 1, a.memory.region, 0, 100));
  post(a.qp, write);
  EXPECT(a.cq, 1, SUCCESS);
  EXPECT(a.cq, 2, SUCCESS);
  EXPECT_NOTHING(b.cq);
  CHECK(is_zero(b.memory.bytes, 200));
  OK(gpurdma_qp_receive(b.qp, 3, b.memory.region, 0, 200));
  OK(gpurdma_qp_send(a.qp, 4, a.memory.region, 0, 200));
  CHECK(EXPECT(b.cq, 3, SUCCESS).length == 200 && holds(b.memory.bytes, 200, 5));
  close_both();
}

/* Cards and shm go to SQE. Soft-RoCE has no such state, and goes to ERR. */
static void a_failed_unreliable_send_stops_the_send_queue(void) {
  open_both(OPTIONS(.qp_type = GPURDMA_QP_UC), NULL);
  gpurdma_sge data = part(&a.memory, 0, 8);
  data.key ^= 1;
  post(a.qp, request(1, GPURDMA_WR_SEND, &data));
  EXPECT(a.cq, 1, BAD_LOCAL_KEY);
  bool has_sqe = !is_soft_roce();
  await_state(a.qp, has_sqe ? GPURDMA_QP_SQE : GPURDMA_QP_ERR);
  if (has_sqe) {
    post(a.qp, request(2, GPURDMA_WR_SEND, NULL));
    EXPECT(a.cq, 2, FLUSHED);
    await_one(&a), await_one(&b);
    post(b.qp, request(3, GPURDMA_WR_SEND, NULL));
    EXPECT(a.cq, 6, SUCCESS);
    EXPECT(b.cq, 3, SUCCESS);
    set_state(a.qp, GPURDMA_QP_RTS);
    post(a.qp, request(4, GPURDMA_WR_SEND, NULL));
    EXPECT(b.cq, 6, SUCCESS);
  }
  close_both();
}

static void multicast_groups_are_joined_and_left_or_unsupported(void) {
  open_unconnected(GPURDMA_DEFAULT_QKEY);
  gpurdma_route group = describe(&a, b.qp).route;
  memcpy(group.gid, (uint8_t[16]){0xff, 0x0e, [15] = 9}, 16);
  if (!(b.info.capabilities & GPURDMA_CAN_MULTICAST)) {
    FAILS(gpurdma_qp_attach_multicast(b.qp, &group), UNSUPPORTED, "multicast");
  } else {
    group.lid = 0xc001;
    OK(gpurdma_qp_attach_multicast(b.qp, &group));
    OK(gpurdma_qp_detach_multicast(b.qp, &group));
    CHECK(gpurdma_qp_detach_multicast(b.qp, &group) != GPURDMA_OK);
    /* A member cannot be destroyed until it leaves, which the library must see to. */
    OK(gpurdma_qp_attach_multicast(b.qp, &group));
  }
  close_both();
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(a_datagram_tells_the_way_back),
      CASE(a_wrong_qkey_or_no_receive_drops_it),
      CASE(a_connected_ud_pair_needs_no_address_handle),
      CASE(uc_drops_what_it_cannot_deliver_and_goes_on),
      CASE(a_failed_unreliable_send_stops_the_send_queue),
      CASE(multicast_groups_are_joined_and_left_or_unsupported),
  };
  return run_cases(cases, COUNT(cases), argc, argv);
}
