// Work that takes much heap before it reaches the GPU gives an error under any `ulimit -v`.
#include <csignal>
#include <vector>

#include "squeeze.hpp"

using namespace gpurdma;

static double total(gpurdma_tensor *tensor) {
  double value;
  OK(gpurdma_tensor_item(s, OP(sum, OP(cast, tensor, GPURDMA_F64), nullptr, 0, false), &value));
  return value;
}

static gpurdma_tensor *ones(gpurdma_dtype dtype, std::vector<int64_t> shape) {
  gpurdma_tensor *tensor = OP(parameter, OP(ones, dtype, shape.data(), shape.size()));
  CHECK(total(tensor) > 0);
  return tensor;
}

static std::vector<gpurdma_tensor *> sums_of_softmaxes() {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  gpurdma_tensor *x = ones(GPURDMA_F64, {1000});
  std::vector<gpurdma_tensor *> results;
  for (int64_t length = 2; length < 20; length++)
    results.push_back(OP(sum, OP(softmax, OP(slice, x, 0, 0, length, 1), 0), nullptr, 0, false));
  return results;
}

HEAP_CASE(new_kernels) {
  auto results = sums_of_softmaxes();
  SQUEEZE(gpurdma_tensor_eval(s, results.data(), results.size()));
  CHECK(fabs(total(results.back()) - 1) < 1e-12);
}

// The compiler runs in a child then, which the system reaps first here, and which gets the group's signals.
HEAP_CASE(new_kernels_in_a_program_with_its_own_signals) {
  Limit limit(RLIMIT_AS, rlim_t(1) << 46);
  CHECK(!setpgid(0, 0));
  signal(SIGCHLD, SIG_IGN), signal(SIGINT, [](int) {});
  auto results = sums_of_softmaxes();
  std::thread([] {
    while (!kill(0, SIGINT)) usleep(5000);
  }).detach();
  OK(gpurdma_tensor_eval(s, results.data(), results.size()));
  CHECK(fabs(total(results.back()) - 1) < 1e-12);
}

HEAP_CASE(a_first_product) {
  gpurdma_tensor *x = ones(GPURDMA_F32, {256, 256}), *product = OP(matmul, x, x);
  CREEP(gpurdma_tensor_eval(s, &product, 1));
  CHECK(total(product) == 1 << 24);
}

static void check_that_cudnn_runs(gpurdma_tensor *result, const char *other_way) {
  std::vector<char> text(1 << 20);
  OK(gpurdma_tensor_explain(s, &result, 1, text.size(), text.data(), nullptr));
  if (cuda_info().cudnn_version >= 91002 && strstr(text.data(), other_way)) FAIL("%s", text.data());
}

HEAP_CASE(a_first_attention) {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  gpurdma_tensor *q = ones(GPURDMA_BF16, {1, 2, 128, 64}), *v = ones(GPURDMA_BF16, {1, 2, 128, 64}), *result;
  CREEP(status_of(result = OP(attention, q, q, v, nullptr)));
  check_that_cudnn_runs(result, "attention in blocks");
  CREEP(gpurdma_tensor_eval(s, &result, 1));
  OK(gpurdma_tensor_backward(s, OP(sum, result, nullptr, 0, false), nullptr, 0));
  CHECK(total(result) == 1 << 14 && total(OP(grad, v)) == 1 << 14);
}

HEAP_CASE(a_first_convolution) {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  gpurdma_tensor *x = ones(GPURDMA_F32, {1, 8, 10, 10}), *weight = ones(GPURDMA_F32, {8, 8, 3, 3}), *result;
  CREEP(status_of(result = OP(convolution, x, weight, nullptr, nullptr)));
  check_that_cudnn_runs(result, "matmul");
  CREEP(gpurdma_tensor_eval(s, &result, 1));
  CHECK(fabs(total(result) - 8 * 8 * 8 * 72) < 1);
}

// The heap may have enough for our own part of a call, but not for that of the driver, cuBLAS or cuDNN.
template <class Call>
static void with_the_last_bytes(int line, Call call) {
  for (size_t bytes = 0; bytes < 2 << 20; bytes += 64 + bytes / 16) {
    gpurdma_status status = with_heap(bytes, call);
    if (status && status != GPURDMA_ERROR_OUT_OF_MEMORY)
      FAIL("line %d, with %zu bytes: %s", line, bytes, gpurdma_last_error());
    // Shows the library that the heap has room again.
    Context::cpu();
    if (!status) return;
  }
  OK(call());
}
#define WITH_THE_LAST_BYTES(call) with_the_last_bytes(__LINE__, [&] { return call; })

HEAP_CASE(launches_with_the_last_bytes) {
  gpurdma_tensor *x = ones(GPURDMA_BF16, {1, 2, 128, 64}), *weight = ones(GPURDMA_BF16, {64, 64});
  // From the second round on, the library also wants a CUDA graph for it.
  for (int round = 0; round < 6; round++) {
    gpurdma_tensor *result = OP(detach, x);
    for (int layer = 0; layer < 5; layer++)
      result = OP(sign, OP(matmul, OP(attention, result, result, result, nullptr), weight));
    WITH_THE_LAST_BYTES(gpurdma_tensor_eval(s, &result, 1));
    CHECK(total(result) == 1 << 14);
  }
}

static void a_cached_kernel_with_the_last_bytes() {
  // The first children fill the disk cache.
  for (int round = 0; round < 2; round++)
    on_both_kinds_of_thread([] {
      open_scope();
      gpurdma_tensor *result = OP(sqrt, ones(GPURDMA_F32, {1000}));
      WITH_THE_LAST_BYTES(gpurdma_tensor_eval(s, &result, 1));
      CHECK(total(result) == 1000);
    });
}

HEAP_CASE(streams_and_moves_with_the_last_bytes) {
  for (int round = 0; round < 40; round++) {
    gpurdma_context *own;
    gpurdma_exchange *exchange;
    gpurdma_stream *stream;
    void *on_device;
    WITH_THE_LAST_BYTES(gpurdma_context_create(nullptr, &own));
    WITH_THE_LAST_BYTES(gpurdma_stream_create(own, &stream));
    WITH_THE_LAST_BYTES(gpurdma_exchange_create(own, 64 << round % 16, nullptr, 0, nullptr, &exchange));
    WITH_THE_LAST_BYTES(gpurdma_exchange_to_device(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
    WITH_THE_LAST_BYTES(gpurdma_exchange_to_host(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
    WITH_THE_LAST_BYTES(gpurdma_exchange_to_device(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
    WITH_THE_LAST_BYTES(gpurdma_exchange_lend(exchange, stream, GPURDMA_LOAN_MUTABLE, &on_device, nullptr));
    if (round % 2) OK(with_heap(0, [&] { return gpurdma_exchange_destroy(exchange); }));
    if (round % 2) OK(with_heap(0, [&] { return gpurdma_context_destroy(own); }));
  }
}

HEAP_CASE(new_threads_with_the_last_bytes) {
  gpurdma_exchange *exchange;
  OK(gpurdma_exchange_create(context, 64, nullptr, 0, nullptr, &exchange));
  for (int round = 0; round < 4; round++) {
    std::thread([&] { WITH_THE_LAST_BYTES(gpurdma_exchange_to_device(exchange, 0, 10000)); }).join();
    std::thread([&] { WITH_THE_LAST_BYTES(gpurdma_context_synchronize(context, 10000)); }).join();
    OK(gpurdma_exchange_to_host(exchange, 0, 10000));
  }
  // A destroy either succeeds, or leaves its handle for the next try.
  for (int round = 0; round < 4; round++) {
    void *on_device;
    OK(gpurdma_exchange_create(context, 64, nullptr, 0, nullptr, &exchange));
    OK(gpurdma_exchange_to_device(exchange, 0, 10000));
    OK(gpurdma_exchange_lend(exchange, nullptr, GPURDMA_LOAN_MUTABLE, &on_device, nullptr));
    std::thread([&] { WITH_THE_LAST_BYTES(gpurdma_exchange_destroy(exchange)); }).join();
    gpurdma_stream *stream;
    OK(gpurdma_stream_wrap(context, nullptr, &stream));
    std::thread([&] { WITH_THE_LAST_BYTES(gpurdma_stream_destroy(stream)); }).join();
  }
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
  const test_case cases[] = {CASE(new_kernels),
                             CASE(new_kernels_in_a_program_with_its_own_signals),
                             CASE(a_first_product),
                             CASE(a_first_attention),
                             CASE(a_first_convolution),
                             CASE(launches_with_the_last_bytes),
                             CASE(a_cached_kernel_with_the_last_bytes),
                             CASE(streams_and_moves_with_the_last_bytes),
                             CASE(new_threads_with_the_last_bytes),
                             CASE(a_long_list_of_pieces)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
