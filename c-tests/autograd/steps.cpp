// Whole training steps: their memory is planned, a repeated one is replayed, and none of that changes a
// result.
#include <cmath>
#include <functional>
#include <utility>

#include "check.hpp"
#include "under_valgrind.h"

using namespace gpurdma;
using Floats = std::vector<float>;
using Tensors = std::vector<Tensor>;
using Mark = std::function<Tensor(const Tensor &)>;

static Tensor unmarked(const Tensor &x) { return x; }
static Tensor evaluated(const Tensor &x) { return eval({x}), x; }

static Tensor noise(const Context &context, const Dims &shape, uint64_t seed) {
  return normal(context, shape, 0, 1, seed);
}

static bool is_gpu(const Context &context) { return context.info().device == GPURDMA_DEVICE_CUDA; }

static double relative_error(const Tensor &actual, const Tensor &expected) {
  const Tensor wide = expected.cast(GPURDMA_F64), difference = actual.cast(GPURDMA_F64) - wide;
  return std::sqrt((difference * difference).sum().item() / (wide * wide).sum().item());
}

// The most that `work` adds to the memory in use.
static uint64_t peak_of(const Context &context, const std::function<void()> &work) {
  context.synchronize();
  context.trim_pool(GPURDMA_POOL_DEVICE);
  const uint64_t before = context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use;
  work();
  context.synchronize();
  return context.pool_info(GPURDMA_POOL_DEVICE).peak_bytes_in_use - before;
}

struct Transformer {
  static constexpr int64_t width = 32, heads = 2, length = 64, words = 50, per_layer = 5;
  const Context &context;
  gpurdma_dtype dtype;
  Tensors weights;

  Transformer(const Context &context, int layers, gpurdma_dtype dtype = GPURDMA_F32)
      : context(context), dtype(dtype) {
    add({words, width});
    for (int layer = 0; layer < layers; layer++)
      add({width, 3 * width}), add(3 * width), add({width, 4 * width}), add({4 * width, width}), add(width);
  }

  void add(const Dims &shape) { weights.push_back(parameter(noise(context, shape, weights.size()) * 0.2)); }

  Tensor loss(int64_t batch, uint64_t seed, const Mark &mark = unmarked) const {
    std::vector<int64_t> text(batch * length);
    for (size_t i = 0; i < text.size(); i++) text[i] = (i * i + seed) % words;
    const Tensor tokens = from_host(context, batch * length, text);
    Tensor x = mark(embedding(weights[0], tokens));
    for (auto w = weights.begin() + 1; w < weights.end(); w += per_layer) {
      const Tensor qkv = matmul(layer_norm(x, w[4]).cast(dtype), w[0].cast(dtype)) + w[1].cast(dtype);
      auto part = [&](int64_t i) {
        return qkv.slice(1, i * width, (i + 1) * width)
            .reshape({batch, length, heads, -1})
            .permute({0, 2, 1, 3});
      };
      x = x + attention(part(0), part(1), part(2), AttentionOptions().causal())
                  .permute({0, 2, 1, 3})
                  .reshape({-1, width});
      const Tensor hidden = gelu(matmul(rms_norm(x).cast(dtype), w[2].cast(dtype)));
      x = mark(x + dropout(matmul(hidden, w[3].cast(dtype)), 0.1, seed));
    }
    return cross_entropy(matmul(layer_norm(x), weights[0].permute({1, 0})), tokens);
  }

  double step(int64_t batch, uint64_t seed, double rate, const Mark &mark = unmarked) const {
    Tensor value = loss(batch, seed, mark);
    value.backward();
    for (const Tensor &weight : weights)
      weight.assign(weight.detach() - rate * weight.grad()), weight.zero_grad();
    return value.item();
  }

  Floats state() const {
    Tensors flat;
    for (const Tensor &weight : weights) flat.push_back(weight.reshape(-1));
    return concat(flat, 0).to_vector<float>();
  }
};

static void check_alike(const Transformer &actual, const Transformer &expected, double tolerance) {
  for (size_t i = 0; i < actual.weights.size(); i++)
    CHECK(relative_error(actual.weights[i], expected.weights[i].to(actual.context)) < tolerance);
}

static void a_deep_model_takes_one_plan_and_gives_what_cutting_by_hand_gives() {
  Context context;
  const Transformer whole(context, 12), cut(context, 12);
  for (int step = 0; step < 2; step++) {
    const uint64_t plans = context.counters().plans;
    const double loss = whole.step(2, step, 0.1);
    CHECK(context.counters().plans - plans <= (step == 0 ? 3 : 0));
    CHECK(std::abs(loss - cut.step(2, step, 0.1, evaluated)) < 1e-4);
  }
  check_alike(whole, cut, 1e-4);
}

static void equal_layers_compile_once() {
  Context context;
  Transformer(context, 3).step(3, 0, 0.1);
  const Transformer deeper(context, 9);
  const gpurdma_counters before = context.counters();
  deeper.step(3, 0, 0.1);
  const gpurdma_counters after = context.counters();
  CHECK(after.compilations + after.disk_cache_hits <= before.compilations + before.disk_cache_hits + 4);
}

static void a_repeated_step_follows_its_inputs_rates_seeds_and_shapes() {
  for (gpurdma_dtype dtype : {GPURDMA_F32, GPURDMA_BF16}) {
    Context context, cpu = Context::cpu();
    const Transformer model(context, 2, dtype), reference(cpu, 2, dtype);
    const uint64_t replays = context.counters().replays;
    const double tolerance = dtype == GPURDMA_F32 ? 1e-3 : 3e-2;
    Tensors clutter;
    for (int step = 0; step < 14; step++) {
      const int64_t batch = step % 5 == 4 ? 3 : 2;
      const double rate = 0.02 * (step % 3);
      CHECK(std::abs(model.step(batch, step, rate) - reference.step(batch, step, rate, evaluated)) <
            tolerance);
      // So that later steps get other addresses.
      if (step == 8)
        for (int64_t count = 1; count < 1 << 20; count += count / 16 + 1)
          clutter.push_back(empty(context, {count, 1}));
    }
    check_alike(model, reference, tolerance);
    CHECK((context.counters().replays - replays >= 6) == is_gpu(context));
  }
}

static void checkpoints_save_memory_and_keep_the_gradients() {
  if (RUNNING_ON_VALGRIND)
    skip("speed", "under valgrind, a step of this size outlasts the context's timeout");
  Context context;
  const Transformer plain(context, 10), marked(context, 10);
  const uint64_t whole = peak_of(context, [&] { plain.step(64, 1, 0.1); });
  CHECK(peak_of(context, [&] { marked.step(64, 1, 0.1, checkpoint); }) < whole / 2);
  check_alike(marked, plain, 1e-4);

  // Also where the loss is read before backward.
  auto held = [&](const Mark &mark) {
    const uint64_t before = context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use;
    const Tensor loss = evaluated(plain.loss(64, 1, mark));
    return context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use - before;
  };
  CHECK(held(checkpoint) < held(unmarked) / 4);
}

static void checkpoints_hold_one_layer_whatever_is_in_it() {
  Context context;
  const Tensor up = parameter(noise(context, {8, 512}, 1)), down = parameter(noise(context, {512, 8}, 2));
  auto peak = [&](int layers, const Mark &middle) {
    return peak_of(context, [&] {
      Tensor x = checkpoint(noise(context, {1024, 8}, 0));
      for (int layer = 0; layer < layers; layer++) x = checkpoint(tanh(matmul(middle(matmul(x, up)), down)));
      x.sum().backward(), flush(context);
      up.zero_grad(), down.zero_grad();
    });
  };
  const Mark shifted = [](const Tensor &h) { return concat({h.slice(0, 0, 1), h}, 0).slice(0, 0, -1); };
  const Mark pooled = [](const Tensor &h) {
    return max_pool(h.unsqueeze(0), 3, PoolingOptions().stride(1).padding(1)).squeeze(0);
  };
  for (const Mark &middle : {shifted, pooled}) CHECK(peak(16, middle) < peak(4, middle) * 3 / 2);
}

static void accumulating_gradients_holds_one_pass_at_a_time() {
  Context context;
  const Transformer model(context, 4);
  auto peak = [&](int passes) {
    return peak_of(context, [&] {
      for (int pass = 0; pass < passes; pass++) {
        const Tensor loss = model.loss(32, pass);
        loss.backward();
      }
      flush(context);
      for (const Tensor &weight : model.weights) weight.zero_grad();
    });
  };
  CHECK(peak(3) < peak(1) * 5 / 4);

  // Here each pass brings an input that is worth freeing.
  Tensors weights;
  for (int layer = 0; layer < 8; layer++)
    weights.push_back(parameter(noise(context, {256, 256}, layer) / 16));
  const Floats rows(4096 * 256, 1);
  auto peak_with_inputs = [&](int passes) {
    return peak_of(context, [&] {
      for (int pass = 0; pass < passes; pass++) {
        Tensor x = from_host(context, {4096, 256}, rows);
        for (const Tensor &weight : weights) x = sin(matmul(x, weight));
        const Tensor loss = std::exchange(x, {}).sum();
        loss.backward();
      }
      flush(context);
      for (const Tensor &weight : weights) weight.zero_grad();
    });
  };
  CHECK(peak_with_inputs(3) < peak_with_inputs(1) * 5 / 4);
}

static void inference_holds_one_layer_at_a_time() {
  Context context;
  NoGrad off(context);
  const Transformer shallow(context, 2), deep(context, 12);
  auto peak = [&](const Transformer &model) { return peak_of(context, [&] { model.loss(32, 0).item(); }); };
  CHECK(peak(deep) <= peak(shallow) * 5 / 4);
}

static void attention_takes_memory_that_is_linear_in_the_length() {
  Context context;
  auto peak = [&](int64_t length) {
    const Tensor x = parameter(noise(context, {1, 2, length, 8}, 0));
    return peak_of(context,
                   [&] { attention(x, x, x, AttentionOptions().causal()).sum().backward(), flush(context); });
  };
  CHECK(peak(4096) < 5 * peak(1024));

  // Here backward has work for every block that needs nothing to be computed again.
  auto peak_across = [&](int64_t length) {
    const Tensor x = parameter(noise(context, {1, 2, length, 8}, 0)), memory = parameter(x);
    return peak_of(context, [&] {
      checkpoint(attention(tanh(checkpoint(x)), memory, memory)).sum().backward(), flush(context);
    });
  };
  CHECK(peak_across(4096) < 5 * peak_across(1024));
}

// On a GPU, cuDNN's backward pass gets these scores in squares.
static void long_attention_agrees_with_attention_in_blocks() {
  Context context;
  const int64_t length = is_gpu(context) ? 4096 + 320 : 320;
  const Tensor upstream = evaluated(noise(context, {2, 8, length, 16}, 3).cast(GPURDMA_BF16));
  Tensors sides;
  for (int64_t heads : {8, 4, 4})
    sides.push_back(parameter(noise(context, {2, heads, length, 16}, sides.size()).cast(GPURDMA_BF16)));
  for (bool causal : {false, true}) {
    const AttentionOptions options = AttentionOptions().causal(causal);
    auto gradients = [&](gpurdma_dtype dtype) {
      const Tensor y = attention(sides[0].cast(dtype), sides[1].cast(dtype), sides[2].cast(dtype), options);
      return (y * upstream).sum().differentiate(sides);
    };
    const Tensors actual = gradients(GPURDMA_BF16), expected = gradients(GPURDMA_F32);
    for (size_t side = 0; side < sides.size(); side++)
      CHECK(relative_error(actual[side], expected[side]) < 1e-2);
  }
}

static void running_out_of_memory_leaves_the_weights_as_they_were() {
  Context context;
  const Transformer model(context, 2), unbroken(context, 2);
  const Floats before = model.state();
  int failures = 0;
  for (uint64_t room = 1 << 12;; room *= 2, failures++) {
    context.set_memory_limit(GPURDMA_POOL_DEVICE, context.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use + room);
    gpurdma_status status = GPURDMA_OK;
    try {
      model.step(4, 0, 0.1);
    } catch (const Error &error) {
      status = error.status();
    }
    context.set_memory_limit(GPURDMA_POOL_DEVICE, SIZE_MAX);
    if (status == GPURDMA_OK) break;
    CHECK(status == GPURDMA_ERROR_OUT_OF_MEMORY && model.state() == before);
  }
  unbroken.step(4, 0, 0.1);
  CHECK(failures > 4 && model.state() == unbroken.state());
}

static void products_with_odd_sizes_and_biases_are_right() {
  Context context;
  const int64_t rows = is_gpu(context) ? 4096 : 40;
  for (int64_t columns : {1001, 1000}) {
    const Tensors sides = {parameter(noise(context, {2, rows, 131}, 1).cast(GPURDMA_BF16)),
                           parameter(noise(context, {columns, 131}, 2).cast(GPURDMA_BF16)),
                           parameter(noise(context, columns, 3).cast(GPURDMA_BF16))};
    auto results = [&](gpurdma_dtype dtype) {
      const Tensor y =
          matmul(sides[0].cast(dtype), sides[1].cast(dtype).permute({1, 0})) + sides[2].cast(dtype);
      Tensors all = (y * y).sum().differentiate(sides);
      all.push_back(y);
      return eval(all), all;
    };
    const Tensors actual = results(GPURDMA_BF16), expected = results(GPURDMA_F32);
    for (size_t i = 0; i < actual.size(); i++) CHECK(relative_error(actual[i], expected[i]) < 1e-2);
  }
  const Tensor many = evaluated(noise(context, {70000, 2, 2}, 4));
  CHECK(relative_error(matmul(many, many), (many.unsqueeze(3) * many.unsqueeze(1)).sum(2)) < 1e-6);
}

static void products_are_exact_unless_tf32_is_allowed() {
  Context context;
  const Tensor x = evaluated(noise(context, {512, 512}, 0));
  const Tensor exact = evaluated(matmul(x.cast(GPURDMA_F64), x.cast(GPURDMA_F64)));
  CHECK(relative_error(matmul(x, x), exact) < 2e-6);
  context.set_tf32(true);
  const double error = relative_error(matmul(x, x), exact);
  CHECK(error < 2e-3 && (error > 2e-5) == is_gpu(context));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_deep_model_takes_one_plan_and_gives_what_cutting_by_hand_gives),
                             CASE(equal_layers_compile_once),
                             CASE(a_repeated_step_follows_its_inputs_rates_seeds_and_shapes),
                             CASE(checkpoints_save_memory_and_keep_the_gradients),
                             CASE(checkpoints_hold_one_layer_whatever_is_in_it),
                             CASE(accumulating_gradients_holds_one_pass_at_a_time),
                             CASE(inference_holds_one_layer_at_a_time),
                             CASE(attention_takes_memory_that_is_linear_in_the_length),
                             CASE(long_attention_agrees_with_attention_in_blocks),
                             CASE(running_out_of_memory_leaves_the_weights_as_they_were),
                             CASE(products_with_odd_sizes_and_biases_are_right),
                             CASE(products_are_exact_unless_tf32_is_allowed)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
