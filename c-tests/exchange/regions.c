/* Regions over exchange buffers: transfers without a copy, and moves that do not overtake them. */
#include <time.h>

#include "kit.h"

enum { BYTES = 70000 };

static gpurdma_nic *nic;
static gpurdma_domain *domain;
static gpurdma_exchange *exchange;
static gpurdma_region *regions[3];
static size_t region_count;

/* Two connected ends. The peer has plain memory, all 8 at first. */
static struct end {
  gpurdma_cq *cq;
  gpurdma_qp *qp;
  gpurdma_address address;
} ends[2], *const ours = ends, *const peer = ends + 1;
static unsigned char peer_memory[BYTES];
static gpurdma_region *peer_region;

static void set_up(void) {
  OK(gpurdma_nic_open(NULL, &nic));
  OK(gpurdma_domain_create(nic, &domain));
  for (int i = 0; i < 2; i++) {
    OK(gpurdma_cq_create(nic, NULL, &ends[i].cq));
    OK(gpurdma_qp_create(domain, ends[i].cq, NULL, &ends[i].qp));
    OK(gpurdma_qp_export(ends[i].qp, &ends[i].address));
  }
  for (int i = 0; i < 2; i++) OK(gpurdma_qp_connect(ends[i].qp, &ends[!i].address, NULL));
  memset(peer_memory, 8, BYTES);
  OK(gpurdma_region_register(domain, NULL, peer_memory, BYTES, GPURDMA_ACCESS_ALL, &peer_region));
  exchange = make_sample(BYTES, 0);
}

static void tear_down(void) {
  OK(gpurdma_exchange_destroy(exchange));
  while (region_count) OK(gpurdma_region_destroy(regions[--region_count]));
  OK(gpurdma_region_destroy(peer_region));
  for (int i = 0; i < 2; i++) {
    OK(gpurdma_qp_destroy(ends[i].qp));
    OK(gpurdma_cq_destroy(ends[i].cq));
  }
  OK(gpurdma_domain_destroy(domain));
  OK(gpurdma_nic_destroy(nic));
}

static gpurdma_region *over(size_t buffer, gpurdma_side side) {
  OK(gpurdma_region_from_exchange(domain, exchange, buffer, side, GPURDMA_ACCESS_ALL,
                                  &regions[region_count]));
  return regions[region_count++];
}

static void complete(const struct end *end) {
  gpurdma_completion done;
  OK(gpurdma_cq_wait(end->cq, PATIENCE_MS, 1, &done, NULL));
  CHECK(done.status == GPURDMA_WC_SUCCESS && done.id == 7);
}

static gpurdma_status post_send(gpurdma_region *region) {
  return gpurdma_qp_send(ours->qp, 7, region, 0, BYTES);
}

static gpurdma_status post_receive(gpurdma_region *region) {
  return gpurdma_qp_receive(ours->qp, 7, region, 0, BYTES);
}

static void peer_receives(int byte) {
  OK(gpurdma_qp_receive(peer->qp, 7, peer_region, 0, BYTES));
  complete(peer);
  complete(ours);
  CHECK(all_are(peer_memory, byte, BYTES));
}

static void peer_sends(void) {
  OK(gpurdma_qp_send(peer->qp, 7, peer_region, 0, BYTES));
  complete(ours);
  complete(peer);
}

static void a_region_works_only_while_its_side_owns_the_exchange(void) {
  set_up();
  gpurdma_region *host = over(BOTH, GPURDMA_SIDE_HOST), *device = over(BOTH, GPURDMA_SIDE_DEVICE);
  gpurdma_region_info info = {.struct_size = sizeof info};
  OK(gpurdma_region_query(host, &info));
  CHECK((void *)info.address == host_of(exchange)->nested.both && info.length == BYTES);
  FAILS(post_send(device), WRONG_STATE, "is on the host");
  OK(post_send(host));
  peer_receives(2);

  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  FAILS(post_receive(host), WRONG_STATE, "is on the device");
  OK(gpurdma_region_query(device, &info));
  CHECK((void *)info.address == lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY)->nested.both);
  FAILS(post_receive(device), WRONG_STATE, "lent read-only");
  lend(exchange, NULL, GPURDMA_LOAN_MUTABLE);
  FAILS(post_send(device), WRONG_STATE, "lent mutably");
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS)); /* refused requests hold nothing */
  OK(gpurdma_exchange_resize(exchange, BOTH, 10 * BYTES));
  FAILS(post_send(host), WRONG_STATE, "moved to other memory");
  tear_down();
}

static void posted_requests_keep_moves_and_loans_away(void) {
  set_up();
  void *device;
  OK(post_receive(over(BOTH, GPURDMA_SIDE_HOST)));
  FAILS(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS), WRONG_STATE, "1 transfer");
  FAILS(gpurdma_exchange_resize(exchange, BOTH, 1), WRONG_STATE, "1 transfer");
  peer_sends();
  OK(gpurdma_exchange_to_device_async(exchange, other_stream, 0));

  memset(peer_memory, 0, BYTES);
  OK(post_send(over(BOTH, GPURDMA_SIDE_DEVICE)));
  lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY);
  FAILS(gpurdma_exchange_lend(exchange, NULL, GPURDMA_LOAN_MUTABLE, &device, NULL), WRONG_STATE,
        "1 transfer");
  FAILS(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS), WRONG_STATE, "1 transfer");
  peer_receives(8);
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));

  OK(post_receive(regions[0]));
  OK(gpurdma_qp_destroy(ours->qp));
  ours->qp = NULL;
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  tear_down();
}

static void nap(void *unused) {
  (void)unused;
  nanosleep(&(struct timespec){.tv_nsec = 30000000}, NULL);
}

static void a_send_follows_the_kernels_of_an_ended_loan(void) {
  set_up();
  gpurdma_region *output = over(OUTPUT, GPURDMA_SIDE_DEVICE);
  OK(gpurdma_exchange_to_device_async(exchange, other_stream, 0));
  const sample *image = lend(exchange, other_stream, GPURDMA_LOAN_MUTABLE);
  OK(gpurdma_stream_launch_host(other_stream, nap, NULL));
  device_fill(other_stream, image->output, 5, BYTES);
  OK(gpurdma_exchange_end_loan(exchange, other_stream));
  OK(post_send(output));
  peer_receives(5);
  tear_down();
}

static void what_a_peer_puts_on_the_device_comes_back(void) {
  set_up();
  gpurdma_region *output = over(OUTPUT, GPURDMA_SIDE_DEVICE);
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  OK(post_receive(output));
  peer_sends();
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->output, 8, BYTES));

  gpurdma_region_info target = {.struct_size = sizeof target};
  gpurdma_sge source;
  OK(gpurdma_region_query(output, &target));
  OK(gpurdma_region_sge(peer_region, 0, BYTES, &source));
  const gpurdma_send_request write = {.id = 7,
                                      .opcode = GPURDMA_WR_WRITE,
                                      .flags = GPURDMA_SEND_SIGNALED,
                                      .buffers = &source,
                                      .buffer_count = 1,
                                      .remote_address = (uintptr_t)target.address,
                                      .remote_key = target.remote_key};
  memset(peer_memory, 9, BYTES);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  OK(gpurdma_region_begin_write(output, PATIENCE_MS));
  OK(gpurdma_qp_post_send(peer->qp, &write, 1, NULL));
  complete(peer);
  OK(gpurdma_region_flush(output));
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->output, 9, BYTES));
  tear_down();
}

static void a_receive_outlives_its_exchange(void) {
  set_up();
  const unsigned char *both = host_of(exchange)->nested.both;
  OK(post_receive(over(BOTH, GPURDMA_SIDE_HOST)));
  OK(gpurdma_exchange_destroy(exchange));
  exchange = make_sample(BYTES, 0);
  peer_sends();
  CHECK(all_are(both, 8, BYTES) && all_are(host_of(exchange)->nested.both, 2, BYTES));
  tear_down();
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(a_region_works_only_while_its_side_owns_the_exchange),
      CASE(posted_requests_keep_moves_and_loans_away), CASE(a_send_follows_the_kernels_of_an_ended_loan),
      CASE(what_a_peer_puts_on_the_device_comes_back), CASE(a_receive_outlives_its_exchange)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
