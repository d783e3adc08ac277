/* What the autograd suites share. Each case starts with an empty scope `s`. */
#ifndef GPURDMA_TESTS_AUTOGRAD_KIT_H
#define GPURDMA_TESTS_AUTOGRAD_KIT_H

#include "check.h"

typedef gpurdma_tensor *tensor;

static gpurdma_context *context;
static gpurdma_scope *s;

#define OP(name, ...) gpurdma_op_##name(s, __VA_ARGS__)
#define SUM(a) gpurdma_op_sum(s, a, NULL, 0, false)
#define DIMS GPURDMA_DIMS
#define SCALAR NULL, 0
#define VECTOR(...) \
  gpurdma_op_from_host(s, GPURDMA_F32, DIMS(COUNT(((float[]){__VA_ARGS__}))), (float[]){__VA_ARGS__})

/* The tensor has exactly these elements. */
#define HOLDS(a, ...) holds(__LINE__, a, (double[]){__VA_ARGS__}, COUNT(((double[]){__VA_ARGS__})))

/* What was last recorded has failed the scope, which is then reset. */
#define REFUSED(code, words) FAILS(gpurdma_scope_reset(s), code, words)

static inline gpurdma_tensor_info info_of(tensor a) {
  gpurdma_tensor_info info = {.struct_size = sizeof info};
  OK(gpurdma_scope_status(s));
  OK(gpurdma_tensor_query(a, &info));
  return info;
}

static inline void holds(int line, tensor a, const double *expected, size_t count) {
  double actual[count];
  if (gpurdma_tensor_read(s, OP(cast, a, GPURDMA_F64), sizeof actual, actual))
    FAIL("line %d: %s", line, gpurdma_last_error());
  for (size_t i = 0; i < count; i++)
    if (actual[i] != expected[i])
      FAIL("line %d: element %zu is %.9g, not %.9g", line, i, actual[i], expected[i]);
}

static inline bool has_shape(tensor a, const int64_t *shape, size_t rank) {
  gpurdma_tensor_info info = info_of(a);
  return info.rank == rank && (!rank || !memcmp(info.shape, shape, rank * sizeof *shape));
}

static inline double item(tensor a) {
  double value;
  OK(gpurdma_tensor_item(s, a, &value));
  return value;
}

static inline tensor leaf(tensor a) { return OP(parameter, a); }

static inline void backward(tensor output) { OK(gpurdma_tensor_backward(s, output, NULL, 0)); }

static inline gpurdma_counters counters(void) {
  gpurdma_counters now = {.struct_size = sizeof now};
  OK(gpurdma_context_counters(context, &now));
  return now;
}

static inline gpurdma_pool_info pool(void) {
  gpurdma_pool_info now = {.struct_size = sizeof now};
  OK(gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT));
  OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &now));
  return now;
}

/* Defines a case that ends by resetting the scope. */
#define TENSOR_CASE(name) \
  static void name##_body(void); \
  static void name(void) { \
    name##_body(); \
    OK(gpurdma_scope_reset(s)); \
  } \
  static void name##_body(void)

static inline int run_tensor_cases(const test_case *cases, size_t count, int argc, char **argv) {
  context = context_or_skip();
  OK(gpurdma_scope_create(context, &s));
  int status = run_cases(cases, count, argc, argv);
  OK(gpurdma_scope_destroy(s));
  OK(gpurdma_context_destroy(context));
  return status;
}

#endif
