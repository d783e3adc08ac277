/* Beside the real libibverbs: the kernel's own answers, raw handles, RDMA CM and the memlock limit. */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <rdma/rdma_cma.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kit.h"

/* Valid values for every attribute. */
static struct ibv_qp_attr plausible(const gpurdma_address_info *peer) {
  struct ibv_qp_attr values = {.path_mtu = IBV_MTU_1024,
                               .dest_qp_num = peer->qp_number,
                               .port_num = a.info.port,
                               .max_rd_atomic = 1,
                               .max_dest_rd_atomic = 1,
                               .timeout = 14,
                               .cap = {1, 1, 1, 1, 0}};
  values.ah_attr = (struct ibv_ah_attr){.is_global = 1,
                                        .port_num = a.info.port,
                                        .dlid = peer->route.lid,
                                        .grh = {.sgid_index = a.info.gid_index, .hop_limit = 1}};
  memcpy(values.ah_attr.grh.dgid.raw, peer->route.gid, 16);
  return values;
}

static uint32_t needed(uint32_t type, uint32_t from, uint32_t to) {
  uint32_t required, optional;
  OK(gpurdma_qp_transition(type, from, to, &required, &optional));
  return required;
}

static bool kernel_takes(struct ibv_qp *qp, struct ibv_qp_attr values, uint32_t from, uint32_t to,
                         uint32_t mask) {
  values.cur_qp_state = from, values.qp_state = to;
  return !ibv_modify_qp(qp, &values, mask | IBV_QP_STATE);
}

/* While it drains, Soft-RoCE refuses what the table allows. */
static void await_drained(struct ibv_qp *qp) {
  struct ibv_qp_attr now;
  do CHECK(!ibv_query_qp(qp, &now, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
  while (now.sq_draining);
}

static void bring(struct ibv_qp *qp, struct ibv_qp_attr values, uint32_t type, uint32_t state) {
  await_drained(qp);
  CHECK(kernel_takes(qp, values, 0, IBV_QPS_RESET, 0));
  uint32_t last = state == IBV_QPS_ERR ? IBV_QPS_INIT : state == IBV_QPS_SQE ? IBV_QPS_RTS : state;
  for (uint32_t to = IBV_QPS_INIT; to <= last; to++)
    CHECK(kernel_takes(qp, values, to - 1, to, needed(type, to - 1, to)));
  if (state == IBV_QPS_ERR) CHECK(kernel_takes(qp, values, last, state, 0));
  await_drained(qp);
}

/* Tries the attributes that we think are needed, and then each one more or one fewer. */
static int compare(uint32_t type, uint32_t from, uint32_t to, struct ibv_qp_attr values) {
  struct ibv_qp *qp = qp_info(a.qp).raw;
  uint32_t required = 0, optional = 0;
  bool exists = !gpurdma_qp_transition(type, from, to, &required, &optional), has_moved = true;
  /* Nothing puts a Soft-RoCE queue pair in SQE, but it believes a `cur_qp_state` that says so. */
  uint32_t claim = from == IBV_QPS_SQE ? IBV_QP_CUR_STATE : 0;
  /* Without attributes, a transition that we lack would fail anyway if it needed some. */
  if (!exists && to >= IBV_QPS_INIT && to <= IBV_QPS_RTS) required = needed(type, to - 1, to);
  int compared = 0;
  for (uint32_t toggled = IBV_QP_STATE; toggled <= IBV_QP_DEST_QPN; toggled *= 2) {
    /* Linux bans alternate paths on RoCE, apart from the table. */
    if (toggled == IBV_QP_ALT_PATH) continue;
    uint32_t mask = (!exists && toggled == IBV_QP_CAP ? 0 : required ^ toggled) | claim | IBV_QP_STATE;
    bool ours = exists && (mask & required) == required && !(mask & ~(required | optional | IBV_QP_STATE));
    if (has_moved) bring(qp, values, type, from);
    has_moved = kernel_takes(qp, values, from, to, mask);
    if (has_moved != ours)
      FAIL("type %u, from %u to %u with %#x: the kernel says %s", type, from, to, mask,
           has_moved ? "yes" : strerror(errno));
    compared++;
  }
  return compared;
}

static void our_transitions_are_the_kernels(void) {
  a = end_open(0);
  int compared = 0;
  for (uint32_t type = GPURDMA_QP_RC; type <= GPURDMA_QP_UD; type++) {
    a.qp = new_qp(&a, OPTIONS(.qp_type = type, .send_depth = 1, .receive_depth = 1));
    gpurdma_address_info own = describe(&a, a.qp);
    for (uint32_t from = IBV_QPS_RESET; from <= IBV_QPS_ERR; from++)
      for (uint32_t to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++)
        compared += compare(type, from, to, plausible(&own));
    OK(gpurdma_qp_destroy(a.qp));
  }
  CHECK(compared == 3 * 7 * 7 * 20);
  a.qp = NULL;
  end_close(&a);
}

static void the_state_stays_true_after_raw_calls(void) {
  a = end_open(0);
  a.qp = new_qp(&a, OPTIONS(.receive_depth = 1));
  gpurdma_address_info own = describe(&a, a.qp);
  struct ibv_qp *raw = qp_info(a.qp).raw;
  void *domain;
  OK(gpurdma_domain_raw(a.domain, &domain));
  CHECK(raw->qp_num == own.qp_number && raw->context == a.info.raw && raw->pd == domain);
  for (int round = 0; round < 2; round++) {
    bring(raw, plausible(&own), GPURDMA_QP_RC, IBV_QPS_RTS);
    OK(gpurdma_qp_receive(a.qp, 1, a.memory.region, 0, 8));
    struct ibv_send_wr send = {.wr_id = 2,
                               .opcode = IBV_WR_SEND_WITH_IMM,
                               .imm_data = htonl(0x01020304),
                               .send_flags = IBV_SEND_SIGNALED},
                       *bad;
    CHECK(!ibv_post_send(raw, &send, &bad));
    CHECK(EXPECT(a.cq, 1, SUCCESS).immediate == 0x01020304);
    EXPECT(a.cq, 2, SUCCESS);
    CHECK(qp_info(a.qp).state == GPURDMA_QP_RTS);
    /* The reset must give this receive's place back. */
    OK(gpurdma_qp_receive(a.qp, 3, a.memory.region, 0, 8));
    bring(raw, plausible(&own), GPURDMA_QP_RC, IBV_QPS_RESET);
    CHECK(qp_info(a.qp).state == GPURDMA_QP_RESET);
    FAILS(gpurdma_qp_send(a.qp, 0, a.memory.region, 0, 8), WRONG_STATE, "RESET");
  }
  end_close(&a);
}

static struct rdma_cm_id *await_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type kind) {
  struct rdma_cm_event *event;
  CHECK(!rdma_get_cm_event(channel, &event) && event->event == kind);
  struct rdma_cm_id *id = event->id;
  rdma_ack_cm_event(event);
  return id;
}

static void follow_cm(struct rdma_cm_id *id, gpurdma_qp *qp) {
  for (int state = IBV_QPS_INIT, mask; state <= IBV_QPS_RTS; state++) {
    struct ibv_qp_attr values = {.qp_state = state};
    CHECK(!rdma_init_qp_attr(id, &values, &mask));
    OK(gpurdma_qp_modify_raw(qp, &values, mask, NULL, NULL));
    CHECK(qp_info(qp).state == (uint32_t)state);
  }
}

static void rdma_cm_can_drive_the_states(void) {
  a = end_open(0), b = end_open(0);
  a.qp = new_qp(&a, NULL), b.qp = new_qp(&b, NULL);
  struct sockaddr_in own = {.sin_family = AF_INET};
  memcpy(&own.sin_addr, describe(&a, b.qp).route.gid + 12, 4);
  struct rdma_event_channel *channel = rdma_create_event_channel();
  struct rdma_cm_id *listener, *client, *server;
  CHECK(channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) &&
        !rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
  CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&own) && !rdma_listen(listener, 1));
  CHECK(!rdma_resolve_addr(client, (struct sockaddr *)&own, rdma_get_local_addr(listener), PATIENCE_MS));
  CHECK(!rdma_resolve_route(await_cm(channel, RDMA_CM_EVENT_ADDR_RESOLVED), PATIENCE_MS));
  await_cm(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
  CHECK(!rdma_connect(client, &(struct rdma_conn_param){
                                  .qp_num = qp_info(a.qp).number, .retry_count = 6, .rnr_retry_count = 7}));
  follow_cm(server = await_cm(channel, RDMA_CM_EVENT_CONNECT_REQUEST), b.qp);
  CHECK(
      !rdma_accept(server, &(struct rdma_conn_param){.qp_num = qp_info(b.qp).number, .rnr_retry_count = 7}));
  follow_cm(await_cm(channel, RDMA_CM_EVENT_CONNECT_RESPONSE), a.qp);
  CHECK(!rdma_establish(client));
  fill(a.memory.bytes, 5000, 1);
  OK(gpurdma_qp_receive(b.qp, 1, b.memory.region, 0, 5000));
  OK(gpurdma_qp_send(a.qp, 2, a.memory.region, 0, 5000));
  CHECK(EXPECT(b.cq, 1, SUCCESS).length == 5000 && holds(b.memory.bytes, 5000, 1));
  rdma_destroy_id(server), rdma_destroy_id(client), rdma_destroy_id(listener);
  rdma_destroy_event_channel(channel);
  close_both();
}

static long pinned_kib(void) {
  char line[256];
  long kib = -1;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) sscanf(line, "VmPin: %ld", &kib);
  fclose(status);
  return kib;
}

/* It gives up the right to lock memory for good, so it comes last. */
static void the_memlock_limit_is_named_with_its_remedy(void) {
  a = end_open(0);
  memory_close(&a.memory);
  struct __user_cap_data_struct none[2] = {0};
  CHECK(
      !syscall(SYS_capset, &(struct __user_cap_header_struct){.version = _LINUX_CAPABILITY_VERSION_3}, none));
  CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 << 10, 64 << 10}));
  long before = pinned_kib();
  gpurdma_region *region;
  FAILS(gpurdma_region_allocate(a.domain, NULL, 1 << 20, GPURDMA_ACCESS_ALL, &region), LIMIT,
        "1048576 bytes");
  CHECK(strstr(gpurdma_last_error(), "65536 bytes") && strstr(gpurdma_last_error(), "ulimit -l") &&
        pinned_kib() == before);
  a.memory = memory_open(&a, 32 << 10, GPURDMA_ACCESS_ALL);
  end_close(&a);
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(our_transitions_are_the_kernels),
      CASE(the_state_stays_true_after_raw_calls),
      CASE(rdma_cm_can_drive_the_states),
      CASE(the_memlock_limit_is_named_with_its_remedy),
  };
  a = end_open(0);
  if (!is_soft_roce()) skip("Soft-RoCE", "drivers of cards add rules of their own");
  end_close(&a);
  return run_cases(cases, COUNT(cases), argc, argv);
}
