/* Long loops, long chains and large spaces. */
#include <malloc.h>
#include <pthread.h>

#include "kit.h"

static size_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

/* Runs 100,000 steps, whose later ones must add no memory. */
static void expect_flat(void (*step)(tensor *), tensor *state) {
  size_t heap = 0, device = 0;
  OK(gpurdma_scope_keep(s, *state));
  for (int count = 0; count < 100000; count++) {
    step(state);
    OK(gpurdma_scope_reset(s));
    if (count == 10000) device = pool().bytes_in_use, heap = heap_bytes();
  }
  CHECK(pool().bytes_in_use <= device + (64 << 10));
  CHECK(heap_bytes() <= heap + (512 << 10));
}

static void descend(tensor *weight) {
  tensor error = OP(sub, *weight, OP(scalar, 3));
  gpurdma_tensor_backward(s, SUM(OP(mul, error, error)), NULL, 0);
  gpurdma_tensor_assign(s, *weight, OP(sub, *weight, OP(mul, OP(grad, *weight), OP(scalar, 0.25))));
  gpurdma_tensor_zero_grad(s, *weight);
}

TENSOR_CASE(a_training_loop_stays_flat_and_plans_once) {
  tensor weight = leaf(VECTOR(0, 1, 2));
  uint64_t plans = counters().plans, allocations = pool().allocations;
  expect_flat(descend, &weight);
  CHECK(counters().plans <= plans + 1 && pool().allocations <= allocations + 8);
  for (int at = 0; at < 3; at++) NEAR(item(OP(slice, weight, 0, at, at + 1, 1)), 3, 1e-6);
  OK(gpurdma_tensor_destroy(weight));
}

static void count_up(tensor *total) {
  tensor next = OP(add, *total, OP(scalar, 1));
  OK(gpurdma_scope_keep(s, next));
  OK(gpurdma_tensor_destroy(*total));
  *total = next;
}

TENSOR_CASE(a_value_that_is_never_evaluated_stays_flat) {
  tensor total = VECTOR(0, 1);
  expect_flat(count_up, &total);
  HOLDS(total, 100000, 100001);
  OK(gpurdma_tensor_destroy(total));
}

static void count_up_in_place(tensor *total) {
  OK(gpurdma_tensor_assign(s, *total, OP(add, *total, OP(scalar, 1))));
  OK(gpurdma_tensor_eval(s, total, 1));
}

/* A block has many threads for the one element, and a late one must not add to an early one's result. */
TENSOR_CASE(a_single_element_is_updated_once_in_each_step) {
  tensor total = VECTOR(0);
  expect_flat(count_up_in_place, &total);
  HOLDS(total, 100000);
  OK(gpurdma_tensor_destroy(total));
}

static void accumulate(tensor *weight) { backward(OP(mul, *weight, VECTOR(1, 2))); }

TENSOR_CASE(gradients_that_are_never_read_stay_flat) {
  tensor weight = leaf(VECTOR(0, 0));
  expect_flat(accumulate, &weight);
  HOLDS(OP(grad, weight), 100000, 200000);
  OK(gpurdma_tensor_destroy(weight));
}

static void *chain(void *differentiates) {
  tensor x = leaf(VECTOR(1)), y = x, one = OP(scalar, 1);
  for (int count = 0; count < 500000; count++) y = OP(add, OP(mul, y, one), x);
  if (differentiates) {
    backward(y);
    HOLDS(OP(grad, x), 500001);
    HOLDS(y, 500001);
  }
  OK(gpurdma_scope_reset(s));
  return NULL;
}

TENSOR_CASE(a_million_chained_ops_fit_a_small_stack) {
  pthread_attr_t small;
  pthread_t thread;
  CHECK(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 256 << 10));
  CHECK(!pthread_create(&thread, &small, chain, context) && !pthread_join(thread, NULL));
  CHECK(!pthread_create(&thread, &small, chain, NULL) && !pthread_join(thread, NULL));
}

static tensor last(tensor a) { return OP(slice, OP(reshape, a, DIMS(-1)), 0, -1, INT64_MAX, 1); }

TENSOR_CASE(a_broadcast_has_over_two_billion_elements) {
  tensor a = leaf(OP(reshape, OP(arange, GPURDMA_F32, 0, 65536, 1), DIMS(65536, 1)));
  tensor b = leaf(OP(reshape, OP(arange, GPURDMA_F32, 0, 32769, 1), DIMS(1, 32769)));
  tensor sum = OP(add, a, b);
  backward(sum);
  HOLDS(last(sum), 65535 + 32768);
  HOLDS(SUM(OP(equal, OP(grad, a), OP(scalar, 32769))), 65536);
  HOLDS(SUM(OP(equal, OP(grad, b), OP(scalar, 65536))), 32769);

  /* Stored too, in bytes, which wrap. */
  tensor bytes =
      OP(add, OP(cast, OP(cast, a, GPURDMA_I32), GPURDMA_U8), OP(cast, OP(cast, b, GPURDMA_I32), GPURDMA_U8));
  OK(gpurdma_tensor_eval(s, &bytes, 1));
  HOLDS(last(bytes), 255);
  HOLDS(SUM(bytes), 127.5 * 65536 * 32769);
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(a_training_loop_stays_flat_and_plans_once),     CASE(a_value_that_is_never_evaluated_stays_flat),
      CASE(a_single_element_is_updated_once_in_each_step), CASE(gradients_that_are_never_read_stay_flat),
      CASE(a_million_chained_ops_fit_a_small_stack),       CASE(a_broadcast_has_over_two_billion_elements)};
  return run_tensor_cases(cases, COUNT(cases), argc, argv);
}
