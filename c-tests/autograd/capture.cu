// Evaluation inside the caller's own CUDA graph.
#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "check.hpp"

#define CUDA(call) CHECK((call) == cudaSuccess)

using namespace gpurdma;
using Floats = std::vector<float>;

struct Graph {
  cudaStream_t stream;
  cudaGraphExec_t executable;

  Graph(const Context &context, const std::function<void()> &record)
      : stream(cudaStream_t(context.info().cuda_stream)) {
    cudaGraph_t graph;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    record();
    flush(context);
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph));
    CUDA(cudaGraphDestroy(graph));
  }
  ~Graph() { cudaGraphExecDestroy(executable); }
  void launch() const { CUDA(cudaGraphLaunch(executable, stream)); }
};

static void a_captured_training_step_gives_what_plain_steps_give() {
  Context context;
  const Tensor x = empty(context, {64, 16});
  auto weights = [&] { return parameter(normal(context, {16, 16}, 0, 0.1, 1)); };
  auto step = [&](const Tensor &w) {
    Tensor y = matmul(tanh(layer_norm(matmul(x, w))), w), loss = (y * y).mean();
    loss.backward();
    w.assign(w.detach() - 0.5 * w.grad()), w.zero_grad();
    return loss.detach();
  };
  const Tensor captured = weights(), plain = weights();
  Tensor loss;
  const Graph graph(context, [&] { loss = step(captured), eval({loss}); });
  for (int round = 0; round < 4; round++) {
    x.assign(normal(context, {64, 16}, 0, 1, round));
    const double expected = step(plain).item();
    // These would take the graph's memory, if that had gone back to the pool.
    std::vector<Tensor> others;
    for (int64_t count = 1; count < 1 << 16; count += count / 8 + 1)
      others.push_back(full(context, count, 7).copy());
    eval(others);
    graph.launch();
    CHECK(loss.item() == expected && captured.to_vector<float>() == plain.to_vector<float>());
    for (const Tensor &other : others) CHECK(other.to_vector<float>().back() == 7);
  }
}

static void a_bad_index_in_any_launch_is_reported() {
  Context context;
  const Tensor table = from_host(context, {3, 1}, Floats{5, 6, 7}),
               indices = empty(context, Dims(2), GPURDMA_I64);
  Tensor rows;
  const Graph graph(context, [&] { rows = embedding(table, indices), eval({rows}); });
  auto launch = [&](std::vector<int64_t> picks) { indices.write(picks), graph.launch(); };
  launch({2, 0});
  CHECK(rows.to_vector<float>() == (Floats{7, 5}));
  launch({1, 9}), launch({1, 1});
  THROWS_WITH(rows.to_vector<float>(), SHAPE, "index 9");
  launch({0, 1});
  CHECK(rows.to_vector<float>() == (Floats{5, 6}));
}

static void a_launch_with_a_bad_index_takes_no_step() {
  Context context;
  const Tensor table = parameter(zeros(context, {3, 1})), indices = empty(context, Dims(2), GPURDMA_I64);
  Optimizer optimizer = Optimizer::sgd(context, 0.5);
  optimizer.add("table", table);
  const Graph graph(context, [&] { optimizer.backward(embedding(table, indices).sum()), optimizer.step(1); });
  auto launch = [&](std::vector<int64_t> picks) { indices.write(picks), graph.launch(); };
  launch({2, 0}), launch({1, 9});
  THROWS_WITH(optimizer.info(), SHAPE, "index 9");
  CHECK(table.to_vector<float>() == (Floats{-1, 0, -1}));
  launch({0, 1});
  CHECK(table.to_vector<float>() == (Floats{-2.5, -1, -1.5}) && optimizer.info().steps == 2);
}

static void a_graph_gives_its_memory_back_and_refuses_reads() {
  Context context;
  auto in_use = [&] { return context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use; };
  const Tensor x = parameter(ones(context, {512, 512}));
  const uint64_t before = in_use();
  {
    const Graph graph(context, [&] {
      eval({matmul(matmul(x, x), x).detach()});
      THROWS_WITH(x.to_vector<float>(), UNSUPPORTED, "capture");
    });
    graph.launch();
    CHECK(in_use() > before + (1 << 20));
    context.synchronize();
  }
  for (int waits = 0; waits < 1000 && in_use() > before; waits++)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  CHECK(in_use() <= before);
}

static void an_import_is_not_given_back_under_work_from_before_the_capture() {
  Context context;
  float *memory;
  CUDA(cudaMalloc(&memory, 4 * sizeof(float)));
  std::atomic<bool> is_released{false};
  Tensor imported = from_memory(context, 4, memory, {},
                                std::shared_ptr<void>(nullptr, [&](void *) { is_released = true; }));
  imported.assign(full(context, 4, 7));
  CHECK(imported.sum().item() == 28);
  Stream::of(context).launch_host([] { std::this_thread::sleep_for(std::chrono::milliseconds(500)); });
  const Tensor total = imported.sum();
  eval({total});
  const Graph graph(context, [&] {
    FAILS(gpurdma_tensor_destroy(imported.release()), TIMEOUT, "keep that memory");
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(!is_released);
  });
  EVENTUALLY(is_released, 20000);
  CHECK(total.item() == 28);
  CUDA(cudaFree(memory));
}

static void an_import_may_end_within_the_capture_that_uses_it() {
  Context context;
  float *memory;
  CUDA(cudaMalloc(&memory, 4 * sizeof(float)));
  Tensor imported = from_memory(context, 4, memory), total;
  const Graph graph(context, [&] {
    total = imported.sum(), eval({total});
    OK(gpurdma_tensor_destroy(imported.release()));
  });
  from_memory(context, 4, memory).assign(full(context, 4, 3));
  graph.launch();
  CHECK(total.item() == 12);
  CUDA(cudaFree(memory));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_captured_training_step_gives_what_plain_steps_give),
                             CASE(a_bad_index_in_any_launch_is_reported),
                             CASE(a_launch_with_a_bad_index_takes_no_step),
                             CASE(a_graph_gives_its_memory_back_and_refuses_reads),
                             CASE(an_import_is_not_given_back_under_work_from_before_the_capture),
                             CASE(an_import_may_end_within_the_capture_that_uses_it)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
