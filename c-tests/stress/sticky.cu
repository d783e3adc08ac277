// After the program's own kernel has faulted, GPU calls give an error with the cause, and never data.
// Everything can be destroyed, and the CPU goes on.
#include "check.hpp"

using namespace gpurdma;

__global__ void fault(volatile float *nowhere) { *nowhere = 1; }

static void a_faulted_gpu_gives_errors_and_the_cpu_goes_on() {
  Context gpu = Context::cuda(), cpu = Context::cpu();
  auto w = parameter(ones(gpu, 1 << 16));
  CHECK((w * 2).sum().item() == 2 << 16);
  auto recorded = (w * 3).sum();
  recorded.backward();

  fault<<<1, 1, 0, static_cast<cudaStream_t>(gpu.info().cuda_stream)>>>(nullptr);
  THROWS_WITH((w * 2).sum().item(), DEVICE, "ILLEGAL_ADDRESS");
  THROWS_WITH(recorded.item(), DEVICE, "ILLEGAL_ADDRESS");
  THROWS_WITH(w.grad().to_vector<float>(), DEVICE, "ILLEGAL_ADDRESS");
  THROWS_WITH(w.to(cpu).to_vector<float>(), DEVICE, "ILLEGAL_ADDRESS");
  THROWS_WITH(tanh(w).max().item(), DEVICE, "ILLEGAL_ADDRESS");
  THROWS_WITH(gpu.synchronize(), DEVICE, "ILLEGAL_ADDRESS");
  THROWS_WITH(ones(Context::cuda(), 1).to_vector<float>(), DEVICE, "ILLEGAL_ADDRESS");

  CHECK((ones(cpu, 1 << 16) * 2).sum().item() == 2 << 16);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_faulted_gpu_gives_errors_and_the_cpu_goes_on)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
