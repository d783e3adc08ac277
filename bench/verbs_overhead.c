/* Posts and polls writes through gpurdma, and then through libibverbs alone on the same queue pair.
 * Under callgrind each of those is a profile of its own. verbs.py runs it.
 */
#include <gpurdma.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { ROUNDS = 32, MOST = 32 };

static gpurdma_qp *qp;
static gpurdma_cq *cq;
static struct ibv_qp *raw_qp;
static struct ibv_qp_ex *extended;
static struct ibv_cq *raw_cq;

/* Both sides get their requests ready-made. */
static gpurdma_sge buffer;
static gpurdma_send_request requests[MOST];
static struct ibv_send_wr chain[MOST];

static void check(gpurdma_status status) {
  if (status == GPURDMA_OK) return;
  fprintf(stderr, "%s\n", gpurdma_last_error());
  exit(1);
}

static int post_ours(int count) { return gpurdma_qp_post_send(qp, requests, count, NULL); }

static int poll_ours(int most) {
  static gpurdma_completion found[MOST];
  size_t count;
  return gpurdma_cq_poll(cq, most, found, &count) || found[0].status ? -1 : (int)count;
}

static int post_bare(int count) {
  struct ibv_send_wr *refused;
  if (!extended) return ibv_post_send(raw_qp, chain, &refused);
  struct ibv_qp_ex *pair = extended;
  ibv_wr_start(pair);
  for (const struct ibv_send_wr *link = chain; link < chain + count; link++) {
    pair->wr_id = link->wr_id, pair->wr_flags = link->send_flags;
    ibv_wr_rdma_write(pair, link->wr.rdma.rkey, link->wr.rdma.remote_addr);
    ibv_wr_set_sge(pair, buffer.key, buffer.address, buffer.length);
  }
  return ibv_wr_complete(pair);
}

static int poll_bare(int most) {
  static struct ibv_wc found[MOST];
  int count = ibv_poll_cq(raw_cq, most, found);
  return found[0].status ? -1 : count;
}

static void profile(const char *side, int (*post)(int), int (*poll)(int), int count, int signaled) {
  for (int round = -1; round < ROUNDS; round++) {
    if (round == 0) CALLGRIND_ZERO_STATS;
    CALLGRIND_TOGGLE_COLLECT;
    int failed = post(count);
    CALLGRIND_TOGGLE_COLLECT;
    /* So that one poll finds all, and no spinning is counted. */
    usleep(40000);
    CALLGRIND_TOGGLE_COLLECT;
    int found = poll(signaled);
    CALLGRIND_TOGGLE_COLLECT;
    if (failed || found != signaled) fprintf(stderr, "%s found %d of %d\n", side, found, signaled), exit(1);
  }
  char name[64];
  snprintf(name, sizeof name, "%s %s %d %d %d", side, extended ? "extended" : "basic", count, signaled,
           ROUNDS);
  CALLGRIND_DUMP_STATS_AT(name);
}

static void compare(const gpurdma_region_info *target, int count, int signaled) {
  for (int i = 0; i < count; i++) {
    uint32_t flags = i >= count - signaled ? GPURDMA_SEND_SIGNALED : 0;
    requests[i] = (gpurdma_send_request){.id = i,
                                         .opcode = GPURDMA_WR_WRITE,
                                         .flags = flags,
                                         .buffers = &buffer,
                                         .buffer_count = 1,
                                         .remote_address = (uintptr_t)target->address,
                                         .remote_key = target->remote_key};
    chain[i] = (struct ibv_send_wr){.wr_id = i,
                                    .next = i + 1 < count ? &chain[i + 1] : NULL,
                                    .sg_list = (void *)&buffer,
                                    .num_sge = 1,
                                    .opcode = IBV_WR_RDMA_WRITE,
                                    .send_flags = flags,
                                    .wr.rdma = {(uintptr_t)target->address, target->remote_key}};
  }
  profile("ours", post_ours, poll_ours, count, signaled);
  profile("bare", post_bare, poll_bare, count, signaled);
}

int main(void) {
  gpurdma_nic *nic;
  gpurdma_domain *domain;
  gpurdma_region *region;
  gpurdma_region_info target = {.struct_size = sizeof target};
  gpurdma_cq_info cq_info = {.struct_size = sizeof cq_info};
  check(gpurdma_nic_open(&(gpurdma_nic_options){sizeof(gpurdma_nic_options), GPURDMA_PROVIDER_VERBS}, &nic));
  check(gpurdma_domain_create(nic, &domain));
  check(gpurdma_cq_create(nic, NULL, &cq));
  check(gpurdma_cq_query(cq, &cq_info));
  check(gpurdma_region_allocate(domain, NULL, 16, GPURDMA_ACCESS_ALL, &region));
  check(gpurdma_region_query(region, &target));
  check(gpurdma_region_sge(region, 8, 8, &buffer));
  for (uint32_t kind = GPURDMA_KIND_BASIC; kind <= GPURDMA_KIND_EXTENDED; kind++) {
    gpurdma_qp_info info = {.struct_size = sizeof info};
    gpurdma_address own;
    check(
        gpurdma_qp_create(domain, cq, &(gpurdma_qp_options){sizeof(gpurdma_qp_options), .kind = kind}, &qp));
    check(gpurdma_qp_export(qp, &own));
    check(gpurdma_qp_connect(qp, &own, NULL));
    check(gpurdma_qp_query(qp, &info));
    raw_qp = info.raw, raw_cq = cq_info.raw,
    extended = kind == GPURDMA_KIND_EXTENDED ? ibv_qp_to_qp_ex(raw_qp) : NULL;
    compare(&target, 1, 1);
    compare(&target, MOST, 1);
    compare(&target, MOST, MOST);
    check(gpurdma_qp_destroy(qp));
  }
}
