/* Holds what was timed against the same expression in f64, and its gradients against differences. */
#include <math.h>

#include "autograd.h"

static const double STEP = 1e-5;

static double total(gpurdma_scope *s, gpurdma_tensor *terms) {
  double sum;
  TRY(gpurdma_tensor_item(s, gpurdma_op_sum(s, terms, NULL, 0, false), &sum));
  return sum;
}

static double norm(gpurdma_scope *s, gpurdma_tensor *a) { return sqrt(total(s, gpurdma_op_mul(s, a, a))); }

static gpurdma_tensor *wide(gpurdma_scope *s, gpurdma_tensor *a) {
  return gpurdma_op_cast(s, a, GPURDMA_F64);
}

/* The result in f64, with input number `moved` that far along its direction. */
static gpurdma_tensor *exact(const prepared *state, gpurdma_tensor *const *directions, size_t moved,
                             double far) {
  gpurdma_scope *s = state->scope;
  gpurdma_tensor *inputs[MOST_INPUTS];
  for (size_t i = 0; i < state->work->count; i++) {
    gpurdma_tensor *shift = gpurdma_op_mul(s, directions[i], gpurdma_op_scalar(s, i == moved ? far : 0));
    inputs[i] = gpurdma_op_add(s, wide(s, state->inputs[i]), shift);
  }
  return autograd_record(s, state->work->expression, inputs);
}

void autograd_check(const prepared *state, gpurdma_tensor *const *outputs, const char *name) {
  gpurdma_scope *s = state->scope;
  const workload *work = state->work;
  double tolerance = work->dtype == GPURDMA_F16 || work->dtype == GPURDMA_BF16 ? 5e-2 : 1e-3;
  gpurdma_tensor *directions[MOST_INPUTS];
  for (size_t i = 0; i < work->count; i++)
    directions[i] =
        gpurdma_op_uniform(s, GPURDMA_F64, work->inputs[i].sizes, work->inputs[i].rank, -1, 1, 100 + i);
  TRY(gpurdma_tensor_eval(s, directions, work->count));

  gpurdma_tensor *result = wide(s, outputs[0]);
  double error = norm(s, gpurdma_op_sub(s, result, exact(state, directions, 0, 0))) / norm(s, result);
  if (!(error < tolerance)) cli_exit(1, "%s: the result is off by %g of its norm", name, error);

  for (size_t i = 0; i < work->count; i++) {
    gpurdma_tensor *terms = gpurdma_op_mul(s, wide(s, outputs[1 + i]), directions[i]);
    gpurdma_tensor *change =
        gpurdma_op_sub(s, exact(state, directions, i, STEP), exact(state, directions, i, -STEP));
    double expected = total(s, gpurdma_op_mul(s, change, wide(s, state->upstream))) / (2 * STEP);
    double slope = total(s, terms);
    if (!(fabs(slope - expected) <= tolerance * norm(s, terms)))
      cli_exit(1, "%s: input %zu has slope %g by its gradient, but %g by differences", name, i, slope,
               expected);
  }
}
