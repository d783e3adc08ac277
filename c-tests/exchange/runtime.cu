// Exchanges beside the CUDA runtime API: the caller's streams, memory and captures.
#include "vector.cuh"

#define CUDA(call) CHECK((call) == cudaSuccess)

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

__global__ void linger() {
  for (int naps = 0; naps < 1000; naps++) __nanosleep(500000);
}

// Destroys it during a capture of its loan's stream, on which a kernel from before has yet to change it.
static gpurdma_status destroy_under_a_late_kernel(gpurdma_exchange *exchange, cudaStream_t raw) {
  gpurdma_stream *stream;
  OK(gpurdma_stream_wrap(context, raw, &stream));
  vector *device = send_and_lend(exchange, stream);
  // Loading a kernel would wait for the one that lingers.
  add<<<64, 256, 0, raw>>>(device, 0);
  OK(gpurdma_stream_synchronize(stream, GPURDMA_TIMEOUT_DEFAULT));
  linger<<<1, 1, 0, raw>>>();
  add<<<64, 256, 0, raw>>>(device, 1);
  cudaGraph_t graph;
  CUDA(cudaStreamBeginCapture(raw, cudaStreamCaptureModeGlobal));
  const gpurdma_status status = gpurdma_exchange_destroy(exchange);
  CUDA(cudaStreamEndCapture(raw, &graph));
  CUDA(cudaGraphDestroy(graph));
  OK(gpurdma_stream_destroy(stream));
  return status;
}

static void a_destroy_during_a_capture_gives_away_no_memory_in_use() {
  cudaStream_t raw;
  CUDA(cudaStreamCreateWithFlags(&raw, cudaStreamNonBlocking));
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_DEVICE));
  const gpurdma_status status = destroy_under_a_late_kernel(make_vector(), raw);
  gpurdma_exchange *next = make_vector();
  OK(gpurdma_exchange_to_device(next, 0, GPURDMA_TIMEOUT_DEFAULT));
  CUDA(cudaStreamSynchronize(raw));
  check_and_destroy(next, 0);
  CHECK(status == GPURDMA_OK);

  void *adopted;
  CUDA(cudaMalloc(&adopted, VALUES * sizeof(int)));
  CHECK(destroy_under_a_late_kernel(make_vector(nullptr, adopted), raw) == GPURDMA_ERROR_TIMEOUT);
  CUDA(cudaStreamSynchronize(raw));
  CUDA(cudaFree(adopted));
  CUDA(cudaStreamDestroy(raw));
}

int main(int argc, char **argv) {
  context = context_or_skip();
  const test_case cases[] = {CASE(the_callers_stream_may_end_before_its_loan),
                             CASE(a_stream_handle_leaves_its_contexts_stream_attached),
                             CASE(runtime_memory_can_be_adopted),
                             CASE(a_capture_survives_calls_on_it_and_beside_it),
                             CASE(a_destroy_during_a_capture_gives_away_no_memory_in_use)};
  run_cases(cases, COUNT(cases), argc, argv);
  OK(gpurdma_context_destroy(context));
}
