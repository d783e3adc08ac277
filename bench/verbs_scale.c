/* usage: verbs_scale PAIRS
 * Makes, connects, uses and destroys that many pairs of queue pairs on one completion queue, on either
 * provider, and prints the microseconds and the kibibytes for each queue pair. verbs.py runs it.
 */
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#define TRY(call) ((call) == GPURDMA_OK ? (void)0 : (puts(gpurdma_last_error()), exit(1)))

static void lap(int count) {
  static double last;
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  double now = time.tv_sec * 1e6 + time.tv_nsec / 1e3;
  if (last) printf("%.0f ", (now - last) / count);
  last = now;
}

static long peak_kib(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

int main(int argc, char **argv) {
  int count = argc == 2 ? 2 * atoi(argv[1]) : 2;
  gpurdma_qp **qps = calloc(count, sizeof *qps);
  gpurdma_qp_options options = {.struct_size = sizeof options, .send_depth = 8, .receive_depth = 8};
  gpurdma_nic *nic;
  gpurdma_domain *domain;
  gpurdma_cq *cq;
  gpurdma_region *region;
  TRY(gpurdma_nic_open(NULL, &nic));
  TRY(gpurdma_domain_create(nic, &domain));
  TRY(gpurdma_cq_create(nic, NULL, &cq));
  TRY(gpurdma_region_allocate(domain, NULL, 16, GPURDMA_ACCESS_ALL, &region));
  long before = peak_kib();

  lap(count);
  for (int i = 0; i < count; i++) TRY(gpurdma_qp_create(domain, cq, &options, &qps[i]));
  for (int i = 0; i < count; i++) {
    gpurdma_address peer;
    TRY(gpurdma_qp_export(qps[i ^ 1], &peer));
    TRY(gpurdma_qp_connect(qps[i], &peer, NULL));
  }
  lap(count);
  for (int i = 0; i < count; i++) {
    TRY(gpurdma_qp_receive(qps[i ^ 1], 0, region, 0, 8));
    TRY(gpurdma_qp_send(qps[i], 1, region, 8, 8));
    for (int side = 0; side < 2; side++) {
      gpurdma_completion done;
      TRY(gpurdma_cq_wait(cq, 30000, 1, &done, NULL));
      TRY(gpurdma_completion_check(&done));
    }
  }
  lap(count);
  for (int i = 0; i < count; i++) TRY(gpurdma_qp_destroy(qps[i]));
  lap(count);
  printf("%.0f\n", (double)(peak_kib() - before) / count);
}
