/* usage: pingpong ADDRESS PORT [MESSAGES]
 *
 * A server for rdma-core's unmodified ibv_rc_pingpong, which shows the states set by hand. It listens
 * on that IPv4 address; port 0 picks a free one. Then run:
 *   ibv_rc_pingpong --ib-dev DEVICE --gid-idx GID --port PORT --iters MESSAGES ADDRESS
 */
#include <arpa/inet.h>
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* ibv_rc_pingpong's defaults, and its greeting: LID, queue pair, first packet number and GID, in hex. */
enum { MESSAGE_BYTES = 4096, MTU = 1024, GREETING_BYTES = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1 };

static void need(bool condition, const char *why) {
  if (condition) return;
  fprintf(stderr, "pingpong: %s\n", why);
  exit(1);
}

static void check(gpurdma_status status) { need(status == GPURDMA_OK, gpurdma_last_error()); }

static int await_client(const char *host, int port, const gpurdma_nic_info *nic) {
  struct sockaddr_in place = {.sin_family = AF_INET, .sin_port = htons(port)};
  socklen_t size = sizeof place;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  need(inet_pton(AF_INET, host, &place.sin_addr) == 1, "that is no IPv4 address");
  need(!bind(listener, (struct sockaddr *)&place, size) && !listen(listener, 1), "cannot listen there");
  getsockname(listener, (struct sockaddr *)&place, &size);
  printf("device %s gid %u port %u\n", nic->name, nic->gid_index, ntohs(place.sin_port));
  fflush(stdout);
  int client = accept(listener, NULL, NULL);
  close(listener);
  return client;
}

static void connect_by_hand(gpurdma_nic *nic, const gpurdma_nic_info *info, gpurdma_qp *qp, int client) {
  gpurdma_address address;
  gpurdma_address_info own = {.struct_size = sizeof own};
  check(gpurdma_qp_export(qp, &address));
  check(gpurdma_address_parse(nic, &address, &own));
  gpurdma_qp_attributes set = {.struct_size = sizeof set,
                               .port = info->port,
                               .route = own.route,
                               .path_mtu = MTU,
                               .sq_psn = own.psn,
                               .timeout = 14,
                               .retry_count = 7,
                               .rnr_retry = 7,
                               .min_rnr_timer = 12,
                               .max_rd_atomic = 1,
                               .max_dest_rd_atomic = 1};

  char text[GREETING_BYTES + 1] = "";
  need(recv(client, text, GREETING_BYTES, MSG_WAITALL) == GREETING_BYTES, "the client sent no greeting");
  int fields = sscanf(text, "%x:%x:%x:", &set.route.lid, &set.dest_qp_number, &set.rq_psn);
  for (int i = 0; i < 16; i++) fields += sscanf(text + 19 + 2 * i, "%2hhx", &set.route.gid[i]);
  need(fields == 3 + 16, "the client's greeting is malformed");

  for (set.state = GPURDMA_QP_INIT; set.state <= GPURDMA_QP_RTS; set.state++) {
    uint32_t optional;
    check(gpurdma_qp_transition(GPURDMA_QP_RC, set.state - 1, set.state, &set.mask, &optional));
    set.mask |= GPURDMA_ATTR_STATE;
    check(gpurdma_qp_modify(qp, &set, NULL, NULL));
  }

  snprintf(text, sizeof text, "%04x:%06x:%06x:", own.route.lid, own.qp_number, own.psn);
  for (int i = 0; i < 16; i++) snprintf(text + 19 + 2 * i, 3, "%02x", own.route.gid[i]);
  need(write(client, text, GREETING_BYTES) == GREETING_BYTES && read(client, text, sizeof "done") > 0,
       "the client left");
}

static uint32_t complete(gpurdma_cq *cq) {
  gpurdma_completion done;
  check(gpurdma_cq_wait(cq, 30000, 1, &done, NULL));
  check(gpurdma_completion_check(&done));
  return done.length;
}

int main(int argc, char **argv) {
  need(argc == 3 || argc == 4, "usage: pingpong ADDRESS PORT [MESSAGES]");
  int messages = argc == 4 ? atoi(argv[3]) : 1000;
  static unsigned char bytes[MESSAGE_BYTES];
  gpurdma_nic *nic;
  gpurdma_domain *domain;
  gpurdma_cq *cq;
  gpurdma_qp *qp;
  gpurdma_region *region;
  gpurdma_nic_options options = {.struct_size = sizeof options, .provider = GPURDMA_PROVIDER_VERBS};
  gpurdma_nic_info info = {.struct_size = sizeof info};
  check(gpurdma_nic_open(&options, &nic));
  check(gpurdma_nic_query(nic, &info));
  check(gpurdma_domain_create(nic, &domain));
  check(gpurdma_cq_create(nic, NULL, &cq));
  check(gpurdma_qp_create(domain, cq, NULL, &qp));
  check(gpurdma_region_register(domain, NULL, bytes, sizeof bytes, GPURDMA_ACCESS_LOCAL_WRITE, &region));
  connect_by_hand(nic, &info, qp, await_client(argv[1], atoi(argv[2]), &info));

  uint32_t length = 0;
  for (int i = 0; i < messages; i++) {
    check(gpurdma_qp_receive(qp, i, region, 0, sizeof bytes));
    length = complete(cq);
    check(gpurdma_qp_send(qp, i, region, 0, length));
    complete(cq);
  }
  printf("%d messages of %u bytes, the last ending in %#x\n", messages, length,
         length ? bytes[length - 1] : 0);
  gpurdma_region_destroy(region);
  gpurdma_qp_destroy(qp);
  gpurdma_cq_destroy(cq);
  gpurdma_domain_destroy(domain);
  gpurdma_nic_destroy(nic);
}
