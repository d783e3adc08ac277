// An optimiser records its update once. Later steps must still follow all that changes.
#include "check.hpp"

using namespace gpurdma;
using Floats = std::vector<float>;
using Indices = std::vector<int64_t>;

static Floats values(const Tensor &tensor) { return tensor.to_vector<float>(); }

static void a_bad_index_leaves_the_weights_and_the_state_as_they_were() {
  Context context;
  auto train = [&](const std::vector<Indices> &batches) {
    const Tensor table = parameter(normal(context, {5, 3}, 0, 1, 1));
    Optimizer optimizer = Optimizer::adamw(context);
    optimizer.add("table", table, 0.1);
    for (const Indices &batch : batches) {
      auto step = [&] {
        const Tensor tokens = from_host(context, 2, Indices{batch[0], 0});
        optimizer.backward(
            cross_entropy(embedding(table, tokens), from_host(context, 2, Indices{batch[1], 1})));
        optimizer.step(0.1);
      };
      if (batch[0] == 77 || batch[1] == 77) {
        THROWS_WITH(step(), SHAPE, "index 77");
      } else {
        step();
      }
    }
    CHECK(optimizer.info().steps == 2);
    return values(table);
  };
  CHECK(train({{77, 0}, {1, 2}, {2, 77}, {4, 0}}) == train({{1, 2}, {4, 0}}));
}

static void gradients_may_lie_anywhere_and_change_from_step_to_step() {
  Context context;
  const Tensor first = parameter(zeros(context, {2, 2})), second = parameter(zeros(context, {2, 2}));
  const Tensor numbers = from_host(context, 8, Floats{0, 1, 2, 3, 4, 5, 6, 7});
  auto from = [&](int64_t start) { return numbers.slice(0, start, start + 4).reshape({2, 2}); };
  Optimizer optimizer = Optimizer::sgd(context);
  optimizer.add("first", first), optimizer.add("second", second);
  Floats expected[2] = {Floats(4), Floats(4)};
  auto step = [&](double rate, const Tensor &for_first, const Tensor &for_second) {
    for (int side : {0, 1}) {
      const Tensor &gradient = side ? for_second : for_first;
      if (!gradient.defined()) continue;
      (side ? second : first).backward(gradient);
      const Floats given = values(gradient + 0);
      for (int i = 0; i < 4; i++) expected[side][i] -= rate * given[i];
    }
    optimizer.step(rate);
    CHECK(values(first) == expected[0] && values(second) == expected[1]);
  };
  step(1, from(0), from(4));
  step(2, from(4), from(0));
  step(1, from(1), from(3));
  step(1, from(1).permute({1, 0}), from(2).cast(GPURDMA_BF16).cast(GPURDMA_F32));
  step(0.5, from(0), {});
  step(0.5, {}, from(0));
  step(1, ones(context, {2, 2}), from(2) * 2);
  step(1, second.detach(), first.detach());
}

static void what_is_held_keeps_its_value_through_a_step() {
  Context context;
  const Tensor weights = parameter(ones(context, {64, 64}));
  Optimizer optimizer = Optimizer::sgd(context);
  optimizer.add("weights", weights);
  std::vector<Tensor> gradients, doubled;
  for (int step = 0; step < 3; step++) {
    matmul(ones(context, {step + 1, 64}), weights).sum().backward();
    gradients.push_back(weights.grad()), doubled.push_back(weights.detach() * 2);
    optimizer.step(1);
  }
  for (int step = 0; step < 3; step++)
    CHECK(values(gradients[step]) == Floats(4096, step + 1) &&
          values(doubled[step]) == Floats(4096, 2 - step * (step + 1)));
}

static void a_gradient_keeps_its_value_if_its_memory_is_assigned() {
  Context context;
  const Tensor weights = parameter(zeros(context, {2, 2})),
               upstream = from_host(context, {2, 2}, Floats(4, 1));
  Optimizer optimizer = Optimizer::sgd(context);
  optimizer.add("weights", weights);
  for (int step = 0; step < 4; step++) {
    weights.backward(step < 2 ? upstream : upstream.permute({1, 0}));
    upstream.assign(upstream * 10);
    // The next gradient is then stored, or is the value of an assignment that has not started.
    optimizer.step(1);
    if (step % 2 == 0) upstream.assign(upstream * 10);
  }
  CHECK(values(weights) == Floats(4, -(1 + 100 + 1000 + 100000)));
}

static void a_gradient_whose_square_overflows_is_clipped_and_not_lost() {
  Context context;
  for (auto [type, size] : {std::pair{GPURDMA_F32, 0x1p100}, {GPURDMA_F64, 0x1p900}}) {
    const Tensor weights = parameter(zeros(context, 4).cast(type));
    Optimizer optimizer = Optimizer::sgd(context, 0, OptimizerOptions().clip(2));
    optimizer.add("weights", weights);
    (weights * size).sum().backward();
    optimizer.step(1);
    CHECK(optimizer.info().gradient_norm == 2 * size && values(weights.cast(GPURDMA_F32)) == Floats(4, -1));
  }
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_bad_index_leaves_the_weights_and_the_state_as_they_were),
                             CASE(gradients_may_lie_anywhere_and_change_from_step_to_step),
                             CASE(what_is_held_keeps_its_value_through_a_step),
                             CASE(a_gradient_keeps_its_value_if_its_memory_is_assigned),
                             CASE(a_gradient_whose_square_overflows_is_clipped_and_not_lost)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
