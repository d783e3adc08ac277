// Calls whose bookkeeping is far larger than the library's reserve give an error under any `ulimit -v`, and
// then work once there is room.
#include <utility>
#include <vector>

#include "squeeze.hpp"

using tensor = gpurdma_tensor *;

static double item(tensor a) {
  double value;
  return OK(gpurdma_tensor_item(s, a, &value)), value;
}

static tensor ones(int64_t count) { return OP(parameter, OP(ones, GPURDMA_F64, &count, 1)); }

static tensor sum(tensor a) { return OP(sum, a, nullptr, 0, false); }

static tensor long_history(tensor x) {
  for (size_t step = 0; step < 3 * many; step++) x = OP(abs, x);
  return x;
}

HEAP_CASE(a_long_backward_pass) {
  tensor x = ones(1), y = long_history(x);
  SQUEEZE(gpurdma_tensor_backward(s, y, nullptr, 0));
  CHECK(item(OP(grad, x)) == 1);
}

HEAP_CASE(a_checkpoint_after_a_long_history) {
  tensor y = long_history(ones(1));
  SQUEEZE(status_of(OP(checkpoint, y)));
}

HEAP_CASE(a_wide_graph) {
  tensor x = ones(many), joined;
  std::vector<int64_t> sizes(many, 1);
  std::vector<tensor> parts(many);
  SQUEEZE(gpurdma_tensor_split(s, x, 0, sizes.data(), many, parts.data()));
  for (tensor &part : parts) part = OP(mul, part, part);
  SQUEEZE(status_of(joined = OP(stack, parts.data(), many, 0)));
  tensor total = sum(joined);
  SQUEEZE(gpurdma_tensor_backward(s, total, nullptr, 0));
  SQUEEZE(gpurdma_tensor_eval(s, &total, 1));
  CHECK(item(total) == many && item(sum(OP(grad, x))) == 2 * many);
}

HEAP_CASE(many_results_and_their_explanation) {
  tensor x = OP(detach, ones(4));
  std::vector<tensor> results;
  size_t length;
  for (size_t at = 0; at < many / 4; at++) results.push_back(sum(OP(mul, x, OP(scalar, at))));
  SQUEEZE(gpurdma_tensor_explain(s, results.data(), results.size(), 0, nullptr, &length));
  SQUEEZE(gpurdma_tensor_eval(s, results.data(), results.size()));
  CHECK(item(results[1000]) == 4000);
}

HEAP_CASE(an_optimiser_of_many_weights) {
  std::string path = "full-heap-" + std::to_string(getpid()) + ".safetensors";
  gpurdma_optimizer *optimizer;
  gpurdma_archive *archive;
  std::vector<tensor> weights(5000);
  OK(gpurdma_optimizer_create_adamw(context, 0, 0, 1e-30, nullptr, &optimizer));
  for (size_t at = 0; at < weights.size(); at++)
    OK(gpurdma_optimizer_add(optimizer, std::to_string(at).c_str(), weights[at] = ones(2), 0, 1));
  tensor loss = sum(OP(stack, weights.data(), weights.size(), 0));
  auto step = [&] {
    gpurdma_status status = gpurdma_tensor_backward(s, loss, nullptr, GPURDMA_GRAD_KEEP_GRAPH);
    return status ? status : gpurdma_optimizer_step(s, optimizer, 0.25);
  };
  SQUEEZE(step());
  CHECK(item(sum(weights[7])) == 1.5);
  SQUEEZE(gpurdma_optimizer_save(optimizer, path.c_str(), nullptr));
  OK(gpurdma_archive_open(path.c_str(), &archive));
  CHECK(!unlink(path.c_str()));
  SQUEEZE(gpurdma_optimizer_load(optimizer, archive));
}

HEAP_CASE(many_pending_gradients_and_assignments) {
  std::vector<tensor> weights(many / 2);
  for (tensor &own : weights) own = ones(2);
  OK(gpurdma_tensor_backward(s, sum(OP(stack, weights.data(), weights.size(), 0)), nullptr, 0));
  SQUEEZE(gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT));
  tensor three = OP(scalar, 3);
  auto assign_all = [&] {
    for (tensor own : weights)
      if (gpurdma_status status = gpurdma_tensor_assign(s, own, three)) return status;
    return gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT);
  };
  SQUEEZE(assign_all());
  CHECK(item(sum(weights[0])) == 6 && item(sum(OP(grad, weights.back()))) == 2);
}

HEAP_CASE(long_texts) {
  std::vector<int64_t> shape(7, 6);
  std::string name(20 << 20, 'a');
  tensor x = OP(normal, GPURDMA_F64, shape.data(), shape.size(), 0, 1, 1);
  size_t length;
  SQUEEZE(gpurdma_tensor_format(s, x, 0, nullptr, &length));
  SQUEEZE(gpurdma_tensor_set_name(s, x, name.c_str()));
}

HEAP_CASE(a_file_of_many_tensors) {
  std::string path = "full-heap-" + std::to_string(getpid()) + ".safetensors";
  std::vector<std::string> texts;
  std::vector<const char *> names;
  while (texts.size() < many) texts.push_back(std::to_string(texts.size()));
  for (const std::string &text : texts) names.push_back(text.c_str());
  std::vector<tensor> tensors(many, ones(1));
  gpurdma_archive *archive;
  SQUEEZE(gpurdma_archive_save(s, path.c_str(), names.data(), tensors.data(), many, nullptr));
  SQUEEZE(gpurdma_archive_open(path.c_str(), &archive));
  CHECK(!unlink(path.c_str()));
}

HEAP_CASE(an_exchange_of_many_buffers) {
  std::vector<gpurdma_buffer> buffers(1 << 20);
  for (size_t at = 0; at < buffers.size(); at++)
    buffers[at].offset = at * sizeof(void *), buffers[at].bytes = 1;
  gpurdma_exchange *exchange;
  size_t count = buffers.size();
  SQUEEZE(
      gpurdma_exchange_create(context, count * sizeof(void *), buffers.data(), count, nullptr, &exchange));
  with_room(1 << 20, [&] {
    OK(gpurdma_exchange_to_device(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
    OK(gpurdma_exchange_to_host(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
    return gpurdma_exchange_destroy(exchange);
  });
}

HEAP_CASE(marks_without_end) {
  gpurdma_buffer buffer{};
  gpurdma_exchange *exchange;
  buffer.bytes = 16 << 20;
  OK(gpurdma_exchange_create(context, sizeof(void *), &buffer, 1, nullptr, &exchange));
  SQUEEZE_EACH(buffer.bytes / 2, gpurdma_exchange_mark_dirty(exchange, 0, 2 * at, 1));
}

// Such as a loop that forgets to detach what it carries on.
HEAP_CASE(a_history_that_grows_until_the_heap_is_full) {
  tensor first = ones(64);
  OK(gpurdma_scope_create(context, &s));
  for (size_t room : {50 << 20, 200 << 20, 450 << 20})
    with_room(room, [&] {
      for (tensor x = first; x;) x = OP(mul, x, first);
      FAILS(gpurdma_scope_reset(s), OUT_OF_MEMORY, "");
      CHECK(item(sum(first)) == 64);
      return GPURDMA_OK;
    });
}

// Each call leaves a little behind, on a stream that never gets to it.
HEAP_CASE(work_that_piles_up) {
  std::vector<gpurdma_stream *> streams(250);
  for (gpurdma_stream *&stream : streams) {
    OK(gpurdma_stream_create(context, &stream));
    OK(gpurdma_stream_launch_host(
        stream, [](void *) { pause(); }, nullptr));
  }
  SQUEEZE_EACH(1000 * streams.size(), gpurdma_stream_launch_host(
                                          streams[at % streams.size()], [](void *) {}, nullptr));
}

// The program takes all that there is, again and again, and so also whatever the library lets go of.
HEAP_CASE(a_program_that_fills_the_heap_itself) {
  tensor x = ones(4), y = sum(OP(mul, x, x));
  void *taken = nullptr;
  auto fill = [&] {
    for (size_t bytes = 1 << 20; bytes >= sizeof taken; bytes -= bytes > 1024 ? bytes / 2 : sizeof taken)
      while (void *block = malloc(bytes)) *static_cast<void **>(block) = std::exchange(taken, block);
  };
  with_room(20 << 20, [&] {
    for (int calls = 0; fill(), OP(add, x, x);) CHECK(++calls < 10);  // These live on the reserve.
    for (int round = 0; round < 1000; round++) {
      double value;
      gpurdma_context *another;
      fill();
      FAILS(status_of(OP(add, x, x)), OUT_OF_MEMORY, "heap");
      fill();
      FAILS(gpurdma_tensor_backward(s, y, nullptr, 0), OUT_OF_MEMORY, "heap");
      fill();
      FAILS(gpurdma_tensor_item(s, y, &value), OUT_OF_MEMORY, "");
      fill();
      FAILS(gpurdma_context_create(nullptr, &another), OUT_OF_MEMORY, "heap");
    }
    while (taken) free(std::exchange(taken, *static_cast<void **>(taken)));
    return GPURDMA_OK;
  });
  OK(gpurdma_tensor_backward(s, y, nullptr, 0));
  CHECK(item(y) == 4 && item(sum(OP(grad, x))) == 8);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_long_backward_pass),
                             CASE(a_checkpoint_after_a_long_history),
                             CASE(a_wide_graph),
                             CASE(many_results_and_their_explanation),
                             CASE(an_optimiser_of_many_weights),
                             CASE(many_pending_gradients_and_assignments),
                             CASE(long_texts),
                             CASE(a_file_of_many_tensors),
                             CASE(an_exchange_of_many_buffers),
                             CASE(marks_without_end),
                             CASE(work_that_piles_up),
                             CASE(a_history_that_grows_until_the_heap_is_full),
                             CASE(a_program_that_fills_the_heap_itself)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
