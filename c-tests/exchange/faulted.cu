// An exchange whose loan ends in a fault. That leaves CUDA unusable, so it has a process to itself.
#include "vector.cuh"

static void take_status(gpurdma_status status, void *taken) {
  __atomic_store_n((int *)taken, status, __ATOMIC_RELEASE);
}

static void a_faulting_kernel_gives_errors_and_no_data() {
  gpurdma_stream *stream;
  OK(gpurdma_stream_wrap(context, nullptr, &stream));
  gpurdma_exchange *exchange = make_vector();
  add<<<1, 32>>>(send_and_lend(exchange, stream), 1);  // slow, so that all is queued before the fault
  add<<<1, 1>>>(nullptr, 1);
  int told = -1;
  if (gpurdma_exchange_to_host_async(exchange, stream, 0) == GPURDMA_OK &&
      gpurdma_exchange_notify(exchange, take_status, &told) == GPURDMA_OK) {
    while (__atomic_load_n(&told, __ATOMIC_ACQUIRE) == -1) continue;
    CHECK(told == GPURDMA_ERROR_DEVICE);
  }
  void *host;
  FAILS(gpurdma_exchange_wait(exchange, 20000), DEVICE, "has faulted");
  FAILS(gpurdma_exchange_host(exchange, &host), DEVICE, "ILLEGAL_ADDRESS");
  gpurdma_exchange_destroy(exchange);
  gpurdma_stream_destroy(stream);
}

int main(int argc, char **argv) {
  context = context_or_skip();
  const test_case cases[] = {CASE(a_faulting_kernel_gives_errors_and_no_data)};
  run_cases(cases, COUNT(cases), argc, argv);
  OK(gpurdma_context_destroy(context));
}
