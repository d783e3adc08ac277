// Many programs end with cudaDeviceReset(), and their destructors then destroy our handles.
#include "check.h"

static void handles_can_be_destroyed_after_a_reset() {
  gpurdma_context *context = context_or_skip();
  gpurdma_buffer buffer{};
  buffer.bytes = 1 << 20;
  gpurdma_exchange *exchange;
  gpurdma_stream *stream, *later;
  void *device;
  CHECK(cudaFree(nullptr) == cudaSuccess);  // a runtime that has not started resets nothing
  OK(gpurdma_stream_create(context, &stream));
  OK(gpurdma_exchange_create(context, sizeof(void *), &buffer, 1, nullptr, &exchange));
  OK(gpurdma_exchange_to_device_async(exchange, stream, 0));
  OK(gpurdma_exchange_lend(exchange, stream, GPURDMA_LOAN_MUTABLE, &device, nullptr));

  CHECK(cudaDeviceReset() == cudaSuccess);
  FAILS(gpurdma_stream_synchronize(stream, 1000), DEVICE, "cudaDeviceReset");
  CHECK(cudaMalloc(&device, 1 << 20) == cudaSuccess);  // the context starts again, without our objects
  FAILS(gpurdma_exchange_to_host(exchange, 0, 1000), DEVICE, "cudaDeviceReset");
  FAILS(gpurdma_stream_create(context, &later), DEVICE, "cudaDeviceReset");
  FAILS(gpurdma_exchange_destroy(exchange), DEVICE, "cudaDeviceReset");
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_DEVICE));
  FAILS(gpurdma_exchange_create(context, sizeof(void *), &buffer, 1, nullptr, &exchange), DEVICE,
        "cudaDeviceReset");
  OK(gpurdma_stream_destroy(stream));
  OK(gpurdma_context_destroy(context));
  CHECK(cudaMemset(device, 0, 1 << 20) == cudaSuccess && cudaFree(device) == cudaSuccess);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(handles_can_be_destroyed_after_a_reset)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
