/* Means, weights and sums of halves, against the exact result rounded once. */
#include <float.h>

#include "arrays.h"

static const struct {
  gpurdma_dtype dtype;
  int bits, lowest, highest;
} TYPES[] = {{GPURDMA_F16, 11, -13, 12}, {GPURDMA_BF16, 8, -20, 12}, {GPURDMA_F32, 24, -6, 6}};
static size_t type;
/* NCCL rounds as it adds, so there the terms are such that its sums are exact. */
static bool on_nccl;

static double rounded(long double value, int bits) {
  int exponent;
  long double fraction = frexpl(value, &exponent);
  return ldexpl(rintl(ldexpl(fraction, bits)), exponent - bits);
}

/* In every other element, two ranks make a tie and the third breaks it with a term that an f32 sum loses. */
static double term(uint32_t of_rank, size_t i) {
  int bits = TYPES[type].bits, lowest = TYPES[type].lowest, highest = TYPES[type].highest;
  uint64_t random = (i * 8 + of_rank + 1) * 0x9e3779b97f4a7c15;
  random = (random ^ random >> 29) * 0xbf58476d1ce4e5b9;
  double fraction = 1 + ldexp(random >> 11, -53);
  if (on_nccl) return rounded(ldexp(fraction, 14), bits < 20 ? bits : 20);
  if (i % 2) return rounded(ldexp(fraction, lowest + random % (highest - lowest)), bits);
  return ldexp(1, (int[]){highest, highest - bits, lowest}[(of_rank + i) % 3]);
}

static double weight_of(uint32_t of_rank) { return 3 + 4 * of_rank; }
static double no_weight(uint32_t of_rank) { return (void)of_rank, 1; }
static double same_weight(uint32_t of_rank) { return (void)of_rank, 7; }

static void expect_exact(array *a, gpurdma_reduction reduction, double (*weight)(uint32_t), size_t first) {
  array_fetch(a);
  for (size_t i = 0; i < a->count; i += i < 2000 ? 1 : 7) {
    long double sum = 0, total = 0;
    for (uint32_t r = 0; r < size; r++)
      sum += (long double)weight(r) * term(r, first + i), total += weight(r);
    double expected = rounded(reduction == GPURDMA_REDUCE_MEAN ? sum / total : sum, TYPES[type].bits);
    if (a->dtype == GPURDMA_F16 && expected > 65504) continue;
    if (array_get(a, i) != expected)
      FAIL("%u ranks, type %d, reduction %d: element %zu of %zu is %a, not %a", size, a->dtype, reduction, i,
           a->count, array_get(a, i), expected);
  }
  array_free(a);
}

static void check_collectives(gpurdma_reduction reduction, size_t count, bool as_tensor) {
  array whole = array_of(TYPES[type].dtype, count * size, as_tensor, term),
        part = array_of(TYPES[type].dtype, count, as_tensor, NULL);
  OK(gpurdma_group_reduce_scatter(group, reduction, &whole.payload, &part.payload, NULL));
  expect_exact(&part, reduction, no_weight, rank * count);
  OK(gpurdma_group_all_reduce(group, reduction, &whole.payload, NULL, NULL));
  expect_exact(&whole, reduction, no_weight, 0);
}

static void check_gradients(gpurdma_reduction reduction, double (*weight)(uint32_t)) {
  array a = array_of(TYPES[type].dtype, 5003, true, term);
  gpurdma_tensor *x = gpurdma_op_parameter(scope, a.payload.tensor);
  OK(gpurdma_tensor_backward(scope, gpurdma_op_mul(scope, x, a.payload.tensor), NULL, 0));
  OK(gpurdma_group_reduce_gradients(scope, group, &x, 1, reduction, weight(rank)));
  a.payload.tensor = gpurdma_op_grad(scope, x);
  expect_exact(&a, reduction, weight, 0);
  OK(gpurdma_scope_reset(scope));
}

static void a_nan_wins(void) {
  static const gpurdma_dtype floats[] = {GPURDMA_BF16, GPURDMA_F32, GPURDMA_F64};
  for (size_t t = 0; t < COUNT(floats); t++)
    for (gpurdma_reduction reduction = GPURDMA_REDUCE_MAX; reduction <= GPURDMA_REDUCE_MIN; reduction++) {
      double values[MAX_RANKS + 1];
      for (uint32_t i = 0; i <= size; i++) values[i] = i == rank ? NAN : 0.5 - rank;
      gpurdma_tensor *x = gpurdma_op_from_host(scope, GPURDMA_F64, GPURDMA_DIMS(size + 1), values);
      x = gpurdma_op_all_reduce(scope, group, gpurdma_op_cast(scope, x, floats[t]), reduction);
      OK(gpurdma_tensor_read(scope, gpurdma_op_cast(scope, x, GPURDMA_F64), (size + 1) * sizeof *values,
                             values));
      for (uint32_t i = 0; i < size; i++) CHECK(isnan(values[i]));
      CHECK(values[size] == (reduction == GPURDMA_REDUCE_MAX ? 0.5 : 1.5 - size));
    }
}

/* In turn: terms whose sum overflows, subnormal ones, and ones that any scaling down would round. */
static int extreme_exponent(size_t i) {
  return (int[]){DBL_MAX_EXP - 40, DBL_MIN_EXP - DBL_MANT_DIG, DBL_MAX_EXP - 40, 0,
                 DBL_MIN_EXP - DBL_MANT_DIG}[i % 5];
}

/* Whole numbers, whose weighted sums are exact. */
static double extreme_digits(uint32_t of_rank, size_t i) {
  double digits = i % 5 == 1 ? 1 + (of_rank * (i % 3) + i) % 4 : 0x1p40 - 1 - (of_rank + i) % 7;
  return i % 2 ? -digits : digits;
}

static double extreme_term(uint32_t of_rank, size_t i) {
  return ldexp(extreme_digits(of_rank, i), extreme_exponent(i));
}

static double small_weight(uint32_t of_rank) { return (1 + of_rank) / 32.0; }

static void expect_extremes(array *a, gpurdma_reduction reduction, double (*weight)(uint32_t), size_t first) {
  array_fetch(a);
  for (size_t i = 0; i < a->count; i += i < 2000 ? 1 : 7) {
    double sum = 0, total = 0;
    for (uint32_t r = 0; r < size; r++) sum += extreme_digits(r, first + i) * weight(r), total += weight(r);
    /* One division of exact numbers, so that even a subnormal result is rounded once. */
    int exponent = extreme_exponent(first + i), half = exponent / 2;
    double expected = ldexp(sum, half) / ldexp(reduction == GPURDMA_REDUCE_MEAN ? total : 1, half - exponent);
    if (array_get(a, i) != expected)
      FAIL("%u ranks: element %zu of %zu is %a, not %a", size, i, a->count, array_get(a, i), expected);
  }
  array_free(a);
}

static void check_extreme_gradients(size_t count, gpurdma_reduction reduction, double (*weight)(uint32_t)) {
  array a = array_of(GPURDMA_F64, count, true, extreme_term);
  gpurdma_tensor *x = gpurdma_op_parameter(scope, gpurdma_op_zeros(scope, GPURDMA_F64, GPURDMA_DIMS(count)));
  OK(gpurdma_tensor_backward(scope, x, a.payload.tensor, 0));
  OK(gpurdma_group_reduce_gradients(scope, group, &x, 1, reduction, weight(rank)));
  a.payload.tensor = gpurdma_op_grad(scope, x);
  expect_extremes(&a, reduction, weight, 0);
}

static void means_take_the_whole_range(size_t count) {
  check_extreme_gradients(count, GPURDMA_REDUCE_MEAN, weight_of);
  check_extreme_gradients(count, GPURDMA_REDUCE_SUM, small_weight);
  if (describe(group).engine == GPURDMA_ENGINE_NCCL) return;
  array whole = array_of(GPURDMA_F64, count, true, extreme_term),
        part = array_of(GPURDMA_F64, count / size, true, NULL);
  OK(gpurdma_group_reduce_scatter(group, GPURDMA_REDUCE_MEAN, &whole.payload, &part.payload, NULL));
  expect_extremes(&part, GPURDMA_REDUCE_MEAN, no_weight, rank * (count / size));
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MEAN, &whole.payload, NULL, NULL));
  expect_extremes(&whole, GPURDMA_REDUCE_MEAN, no_weight, 0);
}

static double weighted(gpurdma_reduction reduction, double weight, double gradient) {
  gpurdma_tensor *x = gpurdma_op_parameter(scope, gpurdma_op_zeros(scope, GPURDMA_F64, GPURDMA_DIMS(1)));
  OK(gpurdma_tensor_backward(scope, x, gpurdma_op_full(scope, GPURDMA_F64, GPURDMA_DIMS(1), gradient), 0));
  OK(gpurdma_group_reduce_gradients(scope, group, &x, 1, reduction, weight));
  OK(gpurdma_tensor_item(scope, gpurdma_op_grad(scope, x), &gradient));
  return gradient;
}

static void weights_take_the_whole_range(void) {
  if (size == 1) return;
  for (int round = 0; round < 40; round++) {
    double largest = round % 2 ? DBL_MAX : -DBL_MAX, weight = 1.1 + round / 7.0 + 1.31 * rank;
    CHECK(fabs(weighted(GPURDMA_REDUCE_MEAN, weight, largest) / largest - 1) < 1e-15);
  }
  CHECK(weighted(GPURDMA_REDUCE_SUM, rank ? 1 : 1e300, rank == 1 ? 0x3p-1074 : 0) == 0x3p-1074);
  double weight = rank ? 0x1p-700 : 0x1p700;
  CHECK(weighted(GPURDMA_REDUCE_MEAN, weight, rank == 1 ? 0x3p1000 : 0) == 0x3p-400);
  CHECK(weighted(GPURDMA_REDUCE_MEAN, weight, rank == 1 ? INFINITY : 0) == INFINITY);
}

static void a_mean_of_the_largest_halves(void) {
  gpurdma_tensor *x = gpurdma_op_full(scope, GPURDMA_BF16, GPURDMA_DIMS(1), 0x1.fep127);
  double mean;
  OK(gpurdma_tensor_item(scope, gpurdma_op_all_reduce(scope, group, x, GPURDMA_REDUCE_MEAN), &mean));
  CHECK(mean == 0x1.fep127);
}

static void everything(void) {
  a_nan_wins();
  a_mean_of_the_largest_halves();
  weights_take_the_whole_range();
  /* Along with the agreement, through slots, and mapped or on the GPU. */
  const size_t counts[] = {101, 20011 / size, (is_set_to("GPURDMA_DEVICE", "cuda") ? 540007 : 135007) / size};
  for (size_t c = 0; c < COUNT(counts); c++) means_take_the_whole_range(counts[c] * size);
  for (type = 0; type < COUNT(TYPES); type++)
    for (gpurdma_reduction reduction = GPURDMA_REDUCE_SUM; reduction <= GPURDMA_REDUCE_MEAN; reduction++) {
      bool is_nccl = describe(group).engine == GPURDMA_ENGINE_NCCL,
           is_mean = reduction == GPURDMA_REDUCE_MEAN;
      on_nccl = is_nccl;
      for (size_t c = 0; c < COUNT(counts) && (is_mean || (TYPES[type].dtype != GPURDMA_F32 && !is_nccl));
           c++)
        check_collectives(reduction, counts[c], true);
      check_gradients(reduction, same_weight);
      on_nccl = false;
      check_gradients(reduction, weight_of);
    }
}

static void one_rank(void) { run_group(1, everything); }
static void two_ranks(void) { run_group(2, everything); }
static void three_ranks(void) { run_group(3, everything); }
static void five_ranks(void) { run_group(5, everything); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(one_rank), CASE(two_ranks), CASE(three_ranks), CASE(five_ranks)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
