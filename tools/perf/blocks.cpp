// The blocks of a transformer. A step evaluates the result, and only then records and evaluates the
// gradients: in a network the upstream gradient depends on the result. A name with a dot is another spelling
// of its block.
#include <cmath>

#include "tensors.hpp"

namespace {
using namespace timing;

const char *dtype_name, *size_name;
uint64_t row_length, given_rate;
bool unchecked, explains;
const cli_flag flags[] = {
    {"dtype", "f32|bf16", "The element type (bf16 on a GPU, else f32)", nullptr, nullptr, &dtype_name},
    {"size", "small|large", "The size of the arrays (large on a GPU)", nullptr, nullptr, &size_name},
    {"columns", "N", "The length of a row, with as many rows as keep the size", nullptr, &row_length,
     nullptr},
    {"rate", "MB/S", "The rate for the floors, in place of a measured one", nullptr, &given_rate, nullptr},
    {"unchecked", nullptr, "Do not check the results, which takes longer than timing them", &unchecked,
     nullptr, nullptr},
    {"explain", nullptr, "Print each plan to standard error", &explains, nullptr, nullptr},
    {}};

constexpr int64_t VOCABULARY = 50257;
constexpr int QUEUED_STEPS = 10;

using Forward = Tensor (*)(const Tensors &inputs);

Tensor wide(const Tensor &x) { return x.dtype() == GPURDMA_BF16 ? x.cast(GPURDMA_F32) : x; }
Tensor narrow(const Tensor &x, const Tensor &model) {
  return x.dtype() == model.dtype() ? x : x.cast(model.dtype());
}

Tensor composed_layer_norm(const Tensors &in) {
  Tensor x = wide(in[0]), centred = x - x.mean(-1, true);
  return narrow(centred * rsqrt((centred * centred).mean(-1, true) + 1e-5) * in[1] + in[2], in[0]);
}

Tensor composed_rms_norm(const Tensors &in) {
  Tensor x = wide(in[0]);
  return narrow(x * rsqrt((x * x).mean(-1, true) + 1e-5) * in[1], in[0]);
}

Tensor composed_cross_entropy(const Tensors &in) {
  Tensor x = wide(in[0]), classes = arange(x.site(), 0, x.shape()[1], 1, GPURDMA_I32);
  return (x.logsumexp(-1) - where(classes == in[1].cast(GPURDMA_I32).unsqueeze(1), x, 0).sum(-1)).mean();
}

/// The halves of a row change places in a view with a negative step. The sines come with their signs.
Tensor rotary_by_view(const Tensors &in) {
  Dims shape = in[0].shape();
  Tensor halves = in[0].reshape({shape[0], shape[1], shape[2], 2, -1});
  return (halves * in[1] + halves.slice(3, -1, INT64_MIN, -1) * in[2]).reshape(shape);
}

Tensor rotary_by_concat(const Tensors &in) {
  int64_t half = in[1].shape()[1];
  Tensor low = in[0].slice(-1, 0, half), high = in[0].slice(-1, half);
  return concat({low * in[1] - high * in[2], high * in[1] + low * in[2]}, -1);
}

Tensor composed_attention(const Tensors &in) {
  Dims shape = in[0].shape();
  Tensor scores = matmul(in[0] * (1 / std::sqrt(shape[3])), in[1].permute({0, 1, 3, 2}));
  Tensor places = arange(scores.site(), 0, shape[2], 1, GPURDMA_I32);
  return matmul(where(places.unsqueeze(1) >= places, scores, -INFINITY).softmax(-1), in[2]);
}

Tensor loop_over_rows(const Tensors &in) {
  Tensor total = zeros(in[0].site(), {}, wide(in[0]).dtype());
  for (int64_t row = 0, rows = in[0].shape()[0]; row < rows; row++)
    total = total + pow(wide(in[0].slice(0, row, row + 1)), 2).sum();
  return total;
}

struct Trained {
  Tensor weights, gradient, mean, square;
};

void composed_adamw(const Trained &own, int step) {
  constexpr double rate = 1e-2, decay = 0.01, first = 0.9, second = 0.999;
  Tensor gradient = wide(own.gradient), mean = first * wide(own.mean) + (1 - first) * gradient;
  Tensor square = second * wide(own.square) + (1 - second) * gradient * gradient;
  Tensor spread = sqrt(square) * (1 / std::sqrt(1 - std::pow(second, step))) + 1e-8;
  own.weights.assign(wide(own.weights) * (1 - rate * decay) -
                     rate / (1 - std::pow(first, step)) * mean / spread);
  own.mean.assign(mean);
  own.square.assign(square);
}

/// The gradients, and then the result.
Tensors both_passes(Forward forward, const Tensors &inputs, const Tensor &upstream, bool tells = false) {
  Tensor result = forward(inputs);
  // A loss needs no upstream gradient, so both of its passes run together.
  if (upstream.defined()) {
    if (tells) fputs(explain({result}).c_str(), stderr);
    eval({result});
  }
  Tensors leaves;
  for (const Tensor &input : inputs)
    if (input.requires_grad()) leaves.push_back(input);
  Tensors outputs = result.differentiate(leaves, upstream);
  outputs.push_back(result.detach());
  if (tells) fputs(explain(outputs).c_str(), stderr);
  eval(outputs);
  return outputs;
}

class Blocks {
 public:
  explicit Blocks(const Context &context)
      : context_(context),
        dtype_(chosen_dtype(dtype_name, context)),
        large_(is_large(size_name, context)),
        copy_rate_(given_rate ? given_rate : perf_copy_rate(context.get())) {
    perf_note("the floors are for %.1f GB/s", copy_rate_ / 1e3);
  }

  void time_rows() {
    const int64_t elements = large_ ? 16384 * 4096 : 1024 * 768;
    if (row_length > uint64_t(elements))
      cli_exit(2, "--columns is over %lld", static_cast<long long>(elements));
    const int64_t columns = row_length ? row_length : large_ ? 4096 : 768, rows = elements / columns;
    const int64_t array = rows * columns, predictions = large_ ? 8192 : 128;
    const Dims matrix{rows, columns};
    auto scaled = [&] { return Tensors{draws_.leaf(matrix), draws_.leaf(columns, 0.1, 1)}; };
    auto shifted = [&] {
      return Tensors{draws_.leaf(matrix), draws_.leaf(columns, 0.1, 1), draws_.leaf(columns, 0.1)};
    };
    auto labelled = [&] {
      return Tensors{draws_.leaf({predictions, VOCABULARY}, 4), draws_.indices(predictions, VOCABULARY)};
    };
    time("layer_norm", 5 * array, shifted, [](const Tensors &in) { return layer_norm(in[0], in[1], in[2]); });
    time("layer_norm.composed", 5 * array, shifted, composed_layer_norm);
    time("rms_norm", 5 * array, scaled, [](const Tensors &in) { return rms_norm(in[0], in[1]); });
    time("rms_norm.composed", 5 * array, scaled, composed_rms_norm);
    auto scores = [&] { return Tensors{draws_.leaf(matrix, 4)}; };
    time("softmax", 5 * array, scores, [](const Tensors &in) { return in[0].softmax(-1); });
    const int64_t logits = predictions * VOCABULARY;
    time("cross_entropy", 2 * logits, labelled,
         [](const Tensors &in) { return cross_entropy(in[0], in[1]); });
    time("cross_entropy.composed", 2 * logits, labelled, composed_cross_entropy);
    auto biased = [&] { return Tensors{draws_.leaf(matrix, 3), draws_.leaf(columns)}; };
    time("bias_gelu", 5 * array, biased, [](const Tensors &in) { return gelu(in[0] + in[1]); });
    auto gated = [&] { return Tensors{draws_.leaf(matrix, 3), draws_.leaf(matrix)}; };
    time("swiglu", 8 * array, gated, [](const Tensors &in) { return silu(in[0]) * in[1]; });
    auto dense = [&] {
      return Tensors{draws_.leaf(matrix), draws_.leaf({columns, columns}, 0.05), draws_.leaf(columns)};
    };
    time("linear", 0, dense, [](const Tensors &in) { return matmul(in[0], in[1]) + in[2]; });
  }

  void time_tokens() {
    const int64_t length = large_ ? 1024 : 256, tokens = large_ ? 16384 : 1024, width = large_ ? 768 : 128;
    const Dims turned = large_ ? Dims{16, 32, length, 128} : Dims{4, 12, length, 64};
    auto angled = [&] {
      Tensor x = draws_.leaf(turned), angles = draws_.values({length, turned[3] / 2}, 3);
      return Tensors{x, Draws::stored(cos(angles)), Draws::stored(sin(angles))};
    };
    auto paired = [&] {
      Tensors in = angled();
      return Tensors{in[0], in[1].unsqueeze(1), Draws::stored(stack({-in[2], in[2]}, 1))};
    };
    const int64_t array = turned[0] * turned[1] * turned[2] * turned[3];
    time("rotary", 4 * array, paired, rotary_by_view);
    time("rotary.concat", 4 * array, angled, rotary_by_concat);
    auto words = [&] {
      return Tensors{draws_.leaf({VOCABULARY, width}), draws_.indices(tokens, VOCABULARY)};
    };
    time("embedding", (3 * tokens + VOCABULARY) * width, words,
         [](const Tensors &in) { return embedding(in[0], in[1]); });
    const Dims heads = large_ ? Dims{8, 12, length, 64} : Dims{2, 4, length, 64};
    auto queries = [&] { return Tensors{draws_.leaf(heads, 2), draws_.leaf(heads, 2), draws_.leaf(heads)}; };
    time("attention", 0, queries,
         [](const Tensors &in) { return attention(in[0], in[1], in[2], AttentionOptions().causal()); });
    time("attention.composed", 0, queries, composed_attention);
  }

  /// Gradients that must cost their own size, in time and in memory.
  void time_parts() {
    time(
        "slices_200", 0,
        [&] {
          return Tensors{draws_.leaf({200, 512})};
        },
        loop_over_rows);
    time(
        "slices_2000", 0,
        [&] {
          return Tensors{draws_.leaf({2000, 512})};
        },
        loop_over_rows);
    auto batched = [&] { return Tensors{draws_.leaf({768, 768}), draws_.leaf({256, 768, 4})}; };
    time("broadcast_matmul", 0, batched, [](const Tensors &in) { return matmul(in[0], in[1]); });
  }

  /// One update of the 148 tensors of GPT-2.
  void time_adamw(const char *name, bool is_composed, const OptimizerOptions &options = {}) {
    if (!start(name)) return;
    const int64_t width = large_ ? 768 : 128;
    std::vector<Dims> shapes = {{large_ ? VOCABULARY : 5000, width}, {1024, width}, {width}, {width}};
    for (int layer = 0; layer < 12; layer++) {
      shapes.insert(shapes.end(), 4, Dims{width});
      for (auto [in, out] : {std::pair{1, 3}, {1, 1}, {1, 4}, {4, 1}})
        shapes.insert(shapes.end(), {{in * width, out * width}, {out * width}});
    }
    std::vector<Trained> all;
    Optimizer optimizer = Optimizer::adamw(context_, options);
    int64_t elements = 0;
    for (const Dims &shape : shapes) {
      auto moment = [&] {
        return is_composed ? Draws::stored(zeros(context_, shape, dtype_).copy()) : Tensor();
      };
      all.push_back({draws_.values(shape, 0.02), draws_.values(shape, 0.1), moment(), moment()});
      elements += all.back().weights.count();
      if (is_composed) continue;
      all.back().weights.set_requires_grad();
      optimizer.add(std::to_string(all.size()), all.back().weights, 0.01);
    }
    int steps = 0;
    auto step = [&] {
      steps++;
      for (const Trained &own : all)
        is_composed ? composed_adamw(own, steps) : own.weights.backward(own.gradient);
      is_composed ? flush(context_) : optimizer.step(1e-2);
    };
    if (!unchecked) {
      // The first step moves each weight by the whole rate, against its gradient.
      Tensors expected;
      for (const Trained &own : all) {
        Tensor gradient = wide(own.gradient);
        expected.push_back(Draws::stored(wide(own.weights.detach()) * (1 - 1e-4) -
                                         1e-2 * gradient / (abs(gradient) + 1e-8)));
      }
      step();
      for (size_t i = 0; i < all.size(); i++) check(name, all[i].weights, expected[i]);
    }
    // By default, bf16 weights have both moments and a master copy in f32.
    finish(name, (is_composed || options.bf16_state || dtype_ == GPURDMA_F32 ? 7 : 15) * elements, step);
  }

 private:
  bool start(const char *name) {
    draws_ = {context_, dtype_};
    return perf_case(name);
  }

  /// `traffic` is the fewest elements that both passes must read and write, or 0 if it is bound by other
  /// things.
  void time(const char *name, int64_t traffic, const std::function<Tensors()> &make, Forward forward) {
    if (!start(name)) return;
    Tensors inputs = make();
    Dims shape = forward(inputs).shape();
    Tensor upstream = shape.empty() ? Tensor() : draws_.values(shape);
    finish(name, traffic, [&] { both_passes(forward, inputs, upstream); });
    Tensors actual = both_passes(forward, inputs, upstream, explains);
    if (unchecked) return;
    // The CPU checks a GPU in f32, and itself in f64.
    Site host = Context::cpu();
    gpurdma_dtype exact = perf_is_cuda(context_.get()) ? GPURDMA_F32 : GPURDMA_F64;
    auto moved = [&](const Tensor &given) {
      Tensor copy = given.detach().to(host).cast(given.dtype() == dtype_ ? exact : given.dtype());
      copy.set_requires_grad(given.requires_grad());
      return copy;
    };
    for (Tensor &input : inputs) input = moved(input);
    Tensors expected = both_passes(forward, inputs, upstream.defined() ? moved(upstream) : Tensor());
    for (size_t i = 0; i < actual.size(); i++) check(name, actual[i].to(host), expected[i]);
  }

  void check(const char *name, const Tensor &actual, const Tensor &expected) const {
    double error = std::sqrt(pow(wide(actual) - expected, 2).sum().item() / pow(expected, 2).sum().item());
    if (!(error < (dtype_ == GPURDMA_BF16 ? 2e-2 : 1e-4)))
      cli_exit(1, "%s: a result is off by %g of its norm", name, error);
  }

  void finish(const char *name, int64_t traffic, const std::function<void()> &step) const {
    context_.synchronize();
    double held = context_.pool_info(GPURDMA_POOL_DEVICE).bytes_in_use;
    Measurement measured = measure(context_, QUEUED_STEPS, step);
    uint64_t bytes = traffic * dtype_size(dtype_);
    report(name, bytes, bytes / copy_rate_, measured, {{"extra_bytes", measured.peak_bytes - held}});
  }

  const Context &context_;
  const gpurdma_dtype dtype_;
  const bool large_;
  const double copy_rate_;
  Draws draws_{};
};

void run() {
  in_context([](const Context &context) {
    Blocks blocks(context);
    blocks.time_rows();
    blocks.time_tokens();
    blocks.time_adamw("adamw", false);
    if (chosen_dtype(dtype_name, context) == GPURDMA_BF16)
      blocks.time_adamw("adamw.bf16_state", false, OptimizerOptions().keep_state_in_bf16());
    blocks.time_adamw("adamw.composed", true);
    blocks.time_parts();
  });
}

}  // namespace

PERF_COMMAND("blocks", "Forward and backward passes of a transformer's blocks", flags, run)
