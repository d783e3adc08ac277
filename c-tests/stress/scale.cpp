// usage: test-scale
// Does each kind of work at a usual size and at ten times that, and prints its cost for each item. Memory
// for each item must not grow with the size. Each run is a fresh process, so that its peak is its own.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.hpp"

using namespace gpurdma;

static void chained_ops(size_t count) {
  Tensor x = parameter(ones(Context(), {16}, GPURDMA_F64)), y = x;
  for (size_t i = 0; i < count; i++) y = y + x;
  y.backward();
  CHECK(x.grad().mean().item() == count + 1);
}

static void parameters(size_t count) {
  Context context;
  std::vector<Tensor> all;
  Tensor loss = zeros(context, {});
  for (size_t i = 0; i < count; i++) {
    all.push_back(parameter(ones(context, 16)));
    loss = loss + (all[i] * all[i]).sum();
  }
  loss.backward();
  for (const Tensor &weights : all) weights.assign(weights - weights.grad());
  for (const Tensor &weights : all) CHECK(weights.to_vector<float>()[0] == -1);
}

static void queue_pairs(size_t count) {
  gpurdma_nic *nic;
  gpurdma_domain *domain;
  gpurdma_cq *cq;
  gpurdma_region *region;
  std::vector<gpurdma_qp *> qps(count);
  OK(gpurdma_nic_open(nullptr, &nic));
  OK(gpurdma_domain_create(nic, &domain));
  OK(gpurdma_cq_create(nic, nullptr, &cq));
  OK(gpurdma_region_allocate(domain, nullptr, 128, GPURDMA_ACCESS_ALL, &region));
  for (auto &qp : qps) OK(gpurdma_qp_create(domain, cq, nullptr, &qp));
  for (size_t i = 0; i < count; i++) {
    gpurdma_address peer;
    OK(gpurdma_qp_export(qps[i ^ 1], &peer));
    OK(gpurdma_qp_connect(qps[i], &peer, nullptr));
    OK(gpurdma_qp_receive(qps[i], 0, region, 0, 64));
  }
  for (auto qp : qps) OK(gpurdma_qp_send(qp, 0, region, 64, 64));
  for (size_t i = 0; i < 2 * count; i++) {
    gpurdma_completion completion;
    OK(gpurdma_cq_wait(cq, 20000, 1, &completion, nullptr));
    OK(gpurdma_completion_check(&completion));
  }
  for (auto qp : qps) OK(gpurdma_qp_destroy(qp));
}

struct Cost {
  double microseconds, kibibytes;
};

static Cost cost_of(void (*work)(size_t), size_t count) {
  fflush(stdout);
  pid_t child = fork();
  if (!child) {
    work(count);
    exit(0);
  }
  int status;
  rusage used;
  CHECK(wait4(child, &status, 0, &used) == child && status == 0);
  auto microseconds = [](timeval time) { return time.tv_sec * 1e6 + time.tv_usec; };
  return {microseconds(used.ru_utime) + microseconds(used.ru_stime), double(used.ru_maxrss)};
}

static void measure(const char *name, void (*work)(size_t), size_t usual) {
  Cost fixed = cost_of(work, 2), each[2];
  for (size_t count : {usual, 10 * usual}) {
    // Memory is that of the second half, since the first items' hides under the peak of starting up.
    size_t half = count / 2;
    Cost first = cost_of(work, half), all = cost_of(work, count), &one = each[count != usual];
    one = {(all.microseconds - fixed.microseconds) / count, (all.kibibytes - first.kibibytes) / half};
    printf("%8zu %-12s %8.1f us of CPU and %6.2f KiB each\n", count, name, one.microseconds, one.kibibytes);
  }
  CHECK(each[1].kibibytes <= 2 * each[0].kibibytes);
}

int main() {
  measure("chained ops", chained_ops, 100000);
  measure("parameters", parameters, 2000);
  measure("queue pairs", queue_pairs, 200);
}
