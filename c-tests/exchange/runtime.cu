// Exchanges beside the CUDA runtime API: the caller's streams, memory, captures and faults.
#include "check.h"

#define CUDA(call) CHECK((call) == cudaSuccess)

struct vector {
  int count;
  int *values;
};

enum { VALUES = 1 << 20 };

__global__ void add(vector *v, int amount) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < v->count; i += gridDim.x * blockDim.x)
    v->values[i] += amount;
}

static gpurdma_context *context;

static gpurdma_exchange *make_vector(void *host_memory = nullptr, void *device_memory = nullptr) {
  gpurdma_buffer buffer{};
  buffer.offset = offsetof(vector, values), buffer.bytes = VALUES * sizeof(int);
  buffer.host_memory = host_memory, buffer.device_memory = device_memory;
  gpurdma_exchange *exchange;
  vector *host;
  OK(gpurdma_exchange_create(context, sizeof(vector), &buffer, 1, nullptr, &exchange));
  OK(gpurdma_exchange_host(exchange, (void **)&host));
  host->count = VALUES;
  for (int i = 0; i < VALUES; i++) host->values[i] = i;
  return exchange;
}

static vector *send_and_lend(gpurdma_exchange *exchange, gpurdma_stream *stream) {
  vector *device;
  OK(gpurdma_exchange_to_device_async(exchange, stream, 0));
  OK(gpurdma_exchange_lend(exchange, stream, GPURDMA_LOAN_MUTABLE, (void **)&device, nullptr));
  return device;
}

static void check_and_destroy(gpurdma_exchange *exchange, int added) {
  vector *host;
  OK(gpurdma_exchange_to_host(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
  OK(gpurdma_exchange_host(exchange, (void **)&host));
  for (int i = 0; i < VALUES; i++) CHECK(host->values[i] == i + added);
  OK(gpurdma_exchange_destroy(exchange));
}

static void the_callers_stream_may_end_before_its_loan() {
  cudaStream_t own;
  CUDA(cudaStreamCreate(&own));
  for (cudaStream_t raw : {cudaStream_t{}, cudaStreamLegacy, own}) {
    gpurdma_stream *stream;
    void *native;
    OK(gpurdma_stream_wrap(context, raw, &stream));
    OK(gpurdma_stream_native(stream, &native));
    CHECK(native == raw);
    gpurdma_exchange *exchange = make_vector();
    add<<<1, 32, 0, raw>>>(send_and_lend(exchange, stream), 3);
    OK(gpurdma_stream_destroy(stream));
    if (raw == own) CUDA(cudaStreamDestroy(own));
    check_and_destroy(exchange, 3);
  }
  gpurdma_stream *stream;
  FAILS(gpurdma_stream_wrap(context, cudaStreamPerThread, &stream), UNSUPPORTED, "each thread");
}

static void a_stream_handle_leaves_its_contexts_stream_attached() {
  cudaStream_t own;
  CUDA(cudaStreamCreate(&own));
  gpurdma_context_options options{};
  gpurdma_context_info info{};
  options.struct_size = sizeof options, options.cuda_stream = own, info.struct_size = sizeof info;
  gpurdma_context *wrapping;
  gpurdma_stream *stream;
  OK(gpurdma_context_create(&options, &wrapping));
  OK(gpurdma_context_stream(wrapping, &stream));
  OK(gpurdma_stream_destroy(stream));
  OK(gpurdma_context_query(wrapping, &info));
  CHECK(info.cuda_stream == own);
  OK(gpurdma_context_destroy(wrapping));
  CUDA(cudaStreamDestroy(own));
}

static void runtime_memory_can_be_adopted() {
  void *pinned, *device, *native;
  gpurdma_stream *stream;
  CUDA(cudaMallocHost(&pinned, VALUES * sizeof(int)));
  CUDA(cudaMallocAsync(&device, VALUES * sizeof(int), 0));
  CUDA(cudaStreamSynchronize(0));
  OK(gpurdma_context_stream(context, &stream));
  OK(gpurdma_stream_native(stream, &native));
  gpurdma_exchange *exchange = make_vector(pinned, device);
  add<<<64, 256, 0, (cudaStream_t)native>>>(send_and_lend(exchange, stream), 5);
  check_and_destroy(exchange, 5);
  OK(gpurdma_stream_destroy(stream));
  CUDA(cudaFreeHost(pinned));
  CUDA(cudaFree(device));
}

static void a_capture_survives_calls_on_it_and_beside_it() {
  cudaStream_t raw;
  gpurdma_stream *stream, *second;
  CUDA(cudaStreamCreateWithFlags(&raw, cudaStreamNonBlocking));
  OK(gpurdma_stream_wrap(context, raw, &stream));
  gpurdma_exchange *exchange = make_vector();
  vector *device = send_and_lend(exchange, stream);
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_PINNED));
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_DEVICE));

  CUDA(cudaStreamBeginCapture(raw, cudaStreamCaptureModeGlobal));
  add<<<64, 256, 0, raw>>>(device, 1);
  FAILS(gpurdma_exchange_to_host_async(exchange, stream, 0), UNSUPPORTED, "capture");
  FAILS(gpurdma_exchange_to_host(exchange, 0, 1000), UNSUPPORTED, "capture");
  FAILS(gpurdma_stream_synchronize(stream, 1000), UNSUPPORTED, "capture");
  FAILS(gpurdma_stream_wrap(context, raw, &second), UNSUPPORTED, "capture");
  FAILS(gpurdma_stream_destroy(stream), UNSUPPORTED, "capture");
  gpurdma_exchange *beside = make_vector();
  send_and_lend(beside, nullptr);
  check_and_destroy(beside, 0);
  cudaGraph_t graph;
  CUDA(cudaStreamEndCapture(raw, &graph));

  cudaGraphExec_t replay;
  CUDA(cudaGraphInstantiate(&replay, graph));
  for (int i = 0; i < 2; i++) CUDA(cudaGraphLaunch(replay, raw));
  check_and_destroy(exchange, 2);
  OK(gpurdma_stream_destroy(stream));
  CUDA(cudaGraphExecDestroy(replay));
  CUDA(cudaGraphDestroy(graph));
  CUDA(cudaStreamDestroy(raw));
}

static void take_status(gpurdma_status status, void *taken) {
  __atomic_store_n((int *)taken, status, __ATOMIC_RELEASE);
}

// It leaves CUDA unusable, so it comes last.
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
  const test_case cases[] = {
      CASE(the_callers_stream_may_end_before_its_loan),
      CASE(a_stream_handle_leaves_its_contexts_stream_attached), CASE(runtime_memory_can_be_adopted),
      CASE(a_capture_survives_calls_on_it_and_beside_it), CASE(a_faulting_kernel_gives_errors_and_no_data)};
  run_cases(cases, COUNT(cases), argc, argv);
  OK(gpurdma_context_destroy(context));
}
