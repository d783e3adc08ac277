// train.c in C++: the same model, flags and output. Failures are exceptions, and nothing is destroyed by
// hand.
//
//   logits[n,k] = b[k] - sum over d of ((x[n,d] - mu[k,d]) / s[k,d])^2
#include <cmath>
#include <gpurdma.hpp>

#include "train_input.h"

using namespace gpurdma;

struct Share {
  Tensor x, y;  // [n,1,D] and [n]
};

// Reads this rank's rows into an exchange, moves that to the device, and looks at it as tensors.
static Share load_share(const Context &context, const Group &group, const table &all) {
  struct Rows {
    float *x;
    int64_t *y;
  };
  size_t first = all.rows * group.rank() / group.size();
  size_t rows = all.rows * (group.rank() + 1) / group.size() - first;
  size_t x_row = all.columns * sizeof(float), y_row = sizeof(int64_t);
  OnHost<Rows> host(context, {buffer(&Rows::x, rows * all.columns), buffer(&Rows::y, rows)});
  check(gpurdma_archive_read(all.file, all.x, first * x_row, rows * x_row, host->x));
  check(gpurdma_archive_read(all.file, all.y, first * y_row, rows * y_row, host->y));
  OnDevice<Rows> device = std::move(host).to_device();
  return {from_exchange(context, device, 0, {rows, 1, all.columns}, GPURDMA_F32),
          from_exchange(context, device, 1, rows, GPURDMA_I64)};
}

int main(int, char **argv) try {
  settings flags = parse_flags(argv);
  table train, test;
  open_tables(flags.data, &train, &test);
  Archive file(train.file);

  Group group = Group::join();
  Context context = group.context();
  bool prints = group.rank() == 0;
  if (prints)
    printf("device %s (%s), provider %s, engine %s, %u rank(s)\n", context.info().device_name,
           context.info().product_name, group.info().provider_name, group.info().engine_name, group.size());
  auto sum_over_ranks = [&](const Tensor &part) {
    return all_reduce(group, part, GPURDMA_REDUCE_SUM).item();
  };

  Share training = load_share(context, group, train), testing = load_share(context, group, test);
  Tensor is_label = training.y.unsqueeze(1) == arange(context, 0, train.classes, 1, GPURDMA_I64);
  Tensor mu = parameter(full(context, {train.classes, train.columns}, 0.5));
  Tensor s = parameter(ones_like(mu)), b = parameter(zeros(context, train.classes));
  std::vector<Tensor> model{mu, s, b};

  // The [n,K,D] values in here are never stored: each kernel computes what it needs of them.
  auto logits = [&](const Tensor &x) {
    Tensor z = (x - mu) / s;
    return b - (z * z).sum(2);
  };

  for (long step = 0; step <= flags.steps; step++) {
    Tensor loss = where(is_label, logits(training.x).log_softmax(1), 0).sum() / -train.rows;
    if (step < flags.steps) {
      loss.backward();
      group.reduce_gradients(model, GPURDMA_REDUCE_SUM);
      for (const Tensor &weights : model) {
        weights.assign(weights - flags.rate * weights.grad());
        weights.zero_grad();
      }
    }
    if (step == 1 || step == 10 || step % 100 == 0 || step == flags.steps) {
      double value = sum_over_ranks(loss);  // from before the update, since tensors are values
      if (!std::isfinite(value)) DIE(NOT_FINITE, step);
      if (prints) printf("step %ld loss %.6f\n", step, value);
    }
  }

  double right = sum_over_ranks((logits(testing.x).argmax(1) == testing.y).sum());
  if (prints) printf("test %.0f/%" PRId64 "\n", right, test.rows);
} catch (const Error &error) {
  DIE("%s", error.what());
}
