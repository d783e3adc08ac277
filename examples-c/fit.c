/* Fits y = a exp(-b t) cos(c t) + d to noisy points with Adam. The updates of a step share one kernel. */
#include <gpurdma.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define TRY(call) \
  ((call) == GPURDMA_OK ? (void)0 : (fprintf(stderr, "fit: %s\n", gpurdma_last_error()), exit(1)))
#define OP(name, ...) gpurdma_op_##name(s, __VA_ARGS__)

typedef gpurdma_tensor *tensor;
enum { A, B, C, D, PARAMETERS, POINTS = 2000, STEPS = 600 };

typedef struct {
  tensor mean, square;
} moments;

static tensor curve(gpurdma_scope *s, const tensor *p, tensor t) {
  tensor decay = OP(exp, OP(neg, OP(mul, p[B], t)));
  return OP(add, OP(mul, OP(mul, p[A], decay), OP(cos, OP(mul, p[C], t))), p[D]);
}

static void blend(gpurdma_scope *s, tensor average, tensor latest, double share) {
  gpurdma_tensor_assign(s, average, OP(add, average, OP(mul, OP(sub, latest, average), OP(scalar, share))));
}

static void adam(gpurdma_scope *s, tensor parameter, moments past, double rate, int step) {
  tensor gradient = OP(grad, parameter);
  blend(s, past.mean, gradient, 0.1);
  blend(s, past.square, OP(mul, gradient, gradient), 0.001);
  tensor spread = OP(sqrt, OP(div, past.square, OP(scalar, 1 - pow(0.999, step))));
  tensor change = OP(mul, past.mean, OP(scalar, rate / (1 - pow(0.9, step))));
  gpurdma_tensor_assign(s, parameter, OP(sub, parameter, OP(div, change, OP(add, spread, OP(scalar, 1e-8)))));
  gpurdma_tensor_zero_grad(s, parameter);
}

int main(void) {
  const double truth[PARAMETERS] = {2, 0.7, 3, 0.5}, guess[PARAMETERS] = {1, 1, 2, 0};
  gpurdma_context *context;
  gpurdma_scope *s, *each_step;
  TRY(gpurdma_context_create(NULL, &context));
  TRY(gpurdma_scope_create(context, &s));
  TRY(gpurdma_scope_create(context, &each_step));

  tensor actual[PARAMETERS], fitted[PARAMETERS];
  moments past[PARAMETERS];
  for (int i = 0; i < PARAMETERS; i++) {
    actual[i] = OP(scalar, truth[i]);
    fitted[i] = OP(parameter, OP(full, GPURDMA_F32, NULL, 0, guess[i]));
    past[i] = (moments){OP(zeros_like, fitted[i]), OP(zeros_like, fitted[i])};
  }
  tensor t = OP(uniform, GPURDMA_F32, GPURDMA_DIMS(POINTS), 0, 5, 1);
  tensor y = OP(add, curve(s, actual, t), OP(normal, GPURDMA_F32, GPURDMA_DIMS(POINTS), 0, 0.05, 2));
  TRY(gpurdma_tensor_eval(s, &y, 1));

  for (int step = 1; step <= STEPS; step++) {
    tensor error = gpurdma_op_sub(each_step, curve(each_step, fitted, t), y);
    tensor loss = gpurdma_op_mean(each_step, gpurdma_op_mul(each_step, error, error), NULL, 0, false);
    gpurdma_tensor_backward(each_step, loss, NULL, 0);
    for (int i = 0; i < PARAMETERS; i++) adam(each_step, fitted[i], past[i], 0.03, step);
    TRY(gpurdma_scope_reset(each_step));
  }

  int misses = 0;
  for (int i = 0; i < PARAMETERS; i++) {
    double value;
    TRY(gpurdma_tensor_item(s, fitted[i], &value));
    printf("%c = %.3f (true: %.3f)\n", 'a' + i, value, truth[i]);
    misses += !(fabs(value - truth[i]) < 0.03);
  }
  TRY(gpurdma_scope_destroy(each_step));
  TRY(gpurdma_scope_destroy(s));
  TRY(gpurdma_context_destroy(context));
  return misses > 0;
}
