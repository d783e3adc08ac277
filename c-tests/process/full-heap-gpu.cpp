// Work that takes much heap before it reaches the GPU gives an error under any `ulimit -v`.
#include <vector>

#include "squeeze.hpp"

using namespace gpurdma;

HEAP_CASE(new_kernels) {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  int64_t count = 1000;
  double value;
  gpurdma_tensor *x = OP(exp, OP(ones, GPURDMA_F64, &count, 1));
  OK(gpurdma_tensor_item(s, OP(sum, x, nullptr, 0, false), &value));
  std::vector<gpurdma_tensor *> results;
  for (int64_t length = 2; length < 20; length++)
    results.push_back(OP(sum, OP(softmax, OP(slice, x, 0, 0, length, 1), 0), nullptr, 0, false));
  SQUEEZE(gpurdma_tensor_eval(s, results.data(), results.size()));
  OK(gpurdma_tensor_item(s, results.back(), &value));
  CHECK(fabs(value - 1) < 1e-12);
}

HEAP_CASE(a_long_list_of_pieces) {
  const size_t count = 1 << 22;
  Endpoint near("near"), far("far");
  Memory source = Memory::allocate(near, Context::cuda(), 2 * count),
         target = Memory::allocate(far, Context::cuda(), count);
  Publication publication = target.publish("target", GPURDMA_ACCESS_REMOTE_WRITE);
  Remote remote = near.add_peer(far.address()).open("target");
  source.write(remote, Pieces::strided(1, 8, 2, 1)).wait();
  Pieces pieces = Pieces::strided(1, count, 2, 1);
  SQUEEZE(gpurdma_transfer_write(source.get(), remote.get(), pieces.get(), nullptr, nullptr));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(new_kernels), CASE(a_long_list_of_pieces)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
