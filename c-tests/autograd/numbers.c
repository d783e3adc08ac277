/* Integers are exact, conversions round once, and derivatives hold at special points. */
#include <math.h>

#include "kit.h"
#include "under_valgrind.h"

#define WHOLES(...) \
  gpurdma_op_from_host(s, GPURDMA_I64, DIMS(COUNT(((int64_t[]){__VA_ARGS__}))), (int64_t[]){__VA_ARGS__})
#define DOUBLES(...) \
  gpurdma_op_from_host(s, GPURDMA_F64, DIMS(COUNT(((double[]){__VA_ARGS__}))), (double[]){__VA_ARGS__})
#define BIT(n) (INT64_C(1) << (n))

static int64_t whole(tensor a) {
  int64_t value;
  OK(gpurdma_tensor_item_integer(s, a, &value));
  return value;
}

static tensor derivative(tensor y, tensor x) {
  tensor slope;
  OK(gpurdma_tensor_differentiate(s, y, NULL, &x, 1, GPURDMA_GRAD_DIFFERENTIABLE, &slope));
  return slope;
}

TENSOR_CASE(products_and_powers_of_integers_are_exact) {
  CHECK(whole(OP(matmul, WHOLES(BIT(31) + 1, 3), WHOLES(BIT(31) + 1, -1))) == BIT(62) + BIT(32) - 2);
  CHECK(whole(OP(pow, WHOLES(3), OP(integer, 39))) == INT64_C(4052555153018976267));
  HOLDS(OP(pow, WHOLES(-1, -1, 1, 2, 0, 0), WHOLES(-3, INT64_MIN, -5, -1, -1, 0)), -1, 1, 1, 0, 0, 1);
  tensor mask = OP(ones, GPURDMA_BOOL, DIMS(300));
  CHECK(whole(OP(matmul, mask, mask)) == 300);
  HOLDS(OP(pow, WHOLES(2), OP(scalar, -1)), 0.5);
  OP(pow, WHOLES(2), OP(integer, -1));
  REFUSED(INVALID_ARGUMENT, "give the exponent as a float");
}

TENSOR_CASE(a_product_of_integer_matrices_stores_only_its_result) {
  tensor a = OP(reshape, OP(arange, GPURDMA_I64, 0, 256 * 256, 1), DIMS(256, 256));
  size_t before = pool().peak_bytes_in_use;
  CHECK(whole(OP(max, OP(matmul, a, a), NULL, 0, false)) == INT64_C(551162314880));
  CHECK(pool().peak_bytes_in_use < before + (32 << 20));
}

TENSOR_CASE(a_remainder_of_integers_never_traps) {
  HOLDS(OP(remainder, WHOLES(INT64_MIN, 5, -7, 7, BIT(62) + 1), WHOLES(-1, 0, 3, -3, 2)), 0, 0, 2, -2, 1);
  OP(remainder, WHOLES(5), OP(integer, 0));
  REFUSED(INVALID_ARGUMENT, "the integer 0");
}

TENSOR_CASE(integers_are_compared_unrounded) {
  tensor counts = OP(cast, WHOLES(BIT(24), BIT(24) + 1), GPURDMA_I32);
  HOLDS(OP(equal, counts, OP(scalar, 0x1p24 + 1)), 0, 1);
  HOLDS(OP(less, VECTOR(0x1p24), counts), 0, 1);
  tensor large = WHOLES(BIT(53) + 1, BIT(53), INT64_MAX, INT64_MIN, 1, 1, 1);
  tensor floats = DOUBLES(0x1p53, 0x1p53, 0x1p63, -0x1p63, 1.5, NAN, -INFINITY);
  HOLDS(OP(equal, large, floats), 0, 1, 0, 1, 0, 0, 0);
  HOLDS(OP(less, large, floats), 0, 0, 1, 0, 1, 0, 0);
  HOLDS(OP(greater_equal, large, floats), 1, 1, 0, 1, 0, 0, 1);
  tensor bytes = OP(cast, WHOLES(44, 200), GPURDMA_U8), limit = OP(full, GPURDMA_I64, SCALAR, 300);
  HOLDS(OP(less, bytes, limit), 1, 1);
  HOLDS(OP(minimum, bytes, limit), 44, 200);
}

TENSOR_CASE(sums_means_and_ranges_of_integers_are_exact) {
  CHECK(whole(SUM(WHOLES(BIT(62), 1, 2))) == BIT(62) + 3);
  HOLDS(OP(mean, WHOLES(BIT(60) + 1, -BIT(60)), NULL, 0, false), 0.5);
  HOLDS(OP(mean, WHOLES(BIT(62), BIT(62), BIT(62), BIT(62)), NULL, 0, false), 0x1p62);
  HOLDS(OP(mean, OP(cast, WHOLES(BIT(24) + 1, -BIT(24)), GPURDMA_I32), NULL, 0, false), 0.5);
  tensor range = OP(arange, GPURDMA_I64, 0x1p62, 0x1p62 + 1024, 341);
  HOLDS(OP(sub, range, OP(integer, BIT(62))), 0, 341, 682, 1023);
  CHECK(info_of(OP(arange, GPURDMA_I64, -1, 0x1p62, 0x1p61)).count == 3);
}

TENSOR_CASE(an_item_is_never_rounded) {
  double value;
  int64_t integer;
  CHECK(item(WHOLES(BIT(60))) == 0x1p60 && whole(WHOLES(INT64_MAX)) == INT64_MAX);
  gpurdma_tensor_item(s, WHOLES(BIT(53) + 1), &value);
  REFUSED(LIMIT, "gpurdma_tensor_item_integer");
  gpurdma_tensor_item_integer(s, VECTOR(1), &integer);
  REFUSED(SHAPE, "does not hold integers");
}

/* Each lies just beside a tie of the narrow type, where a wider rounding on the way would put it. */
TENSOR_CASE(a_conversion_rounds_once) {
  const struct {
    gpurdma_dtype dtype;
    double unit;
  } steps[] = {{GPURDMA_F16, 0x1p-10}, {GPURDMA_BF16, 0x1p-7}, {GPURDMA_F32, 0x1p-23}};
  for (size_t i = 0; i < COUNT(steps); i++) {
    gpurdma_dtype dtype = steps[i].dtype;
    double unit = steps[i].unit, above = 1 + unit / 2 + 0x1p-50, below = 1 + unit * 1.5 - 0x1p-50,
           next = 1 + unit;
    HOLDS(OP(cast, DOUBLES(above, below, -above, 1 + unit / 2), dtype), next, next, -next, 1);
    HOLDS(OP(full, dtype, SCALAR, above), next);
    HOLDS(OP(maximum, OP(zeros, dtype, DIMS(1)), OP(scalar, below)), next);
    HOLDS(OP(arange, dtype, above, 2, 1), next);
    HOLDS(OP(uniform, dtype, DIMS(2), above, above, 1), next, next);
    /* valgrind converts an i64 to f32 through f64, which rounds twice. */
    if (dtype == GPURDMA_F16 || RUNNING_ON_VALGRIND) continue;
    int64_t large = BIT(62) + (int64_t)(0x1p61 * unit) + 1;
    HOLDS(OP(cast, WHOLES(large, -large, INT64_MIN), dtype), 0x1p62 * next, -0x1p62 * next, -0x1p63);
    HOLDS(OP(cast, OP(integer, large), dtype), 0x1p62 * next);
  }
  tensor words = OP(cast, WHOLES(BIT(30) + BIT(22) + 1, INT32_MAX, INT32_MIN), GPURDMA_I32);
  HOLDS(OP(cast, words, GPURDMA_BF16), 0x1p30 + 0x1p23, 0x1p31, -0x1p31);
  HOLDS(OP(cast, DOUBLES(0x1p-134 + 0x1p-180, 0x1p-134, 1e300), GPURDMA_BF16), 0x1p-133, 0, INFINITY);
  HOLDS(OP(cast, DOUBLES(0x1p-25 + 0x1p-70, 65520 - 0x1p-30), GPURDMA_F16), 0x1p-24, 65504);
  HOLDS(OP(isnan, OP(cast, DOUBLES(NAN, INFINITY), GPURDMA_F16)), 1, 0);
  HOLDS(OP(min, OP(isfinite, OP(uniform, GPURDMA_F32, DIMS(99), -3e38, 3e38, 1)), NULL, 0, false), 1);
}

TENSOR_CASE(half_types_are_summed_in_f32) {
  tensor many = OP(full, GPURDMA_F16, DIMS(100000), 1000),
         few = OP(cast, VECTOR(256, 1, 1, 1, 1), GPURDMA_BF16);
  HOLDS(OP(mean, many, NULL, 0, false), 1000);
  HOLDS(SUM(few), 260);
  HOLDS(OP(matmul, few, OP(ones_like, few)), 260);
}

TENSOR_CASE(a_half_gradient_outlives_a_result_that_underflows) {
  tensor a = OP(full, GPURDMA_F16, DIMS(1), 0x1p-24), b = leaf(OP(full, GPURDMA_F16, DIMS(1), 4));
  backward(OP(mul, OP(div, a, b), OP(scalar, 1024)));
  HOLDS(OP(grad, b), -0x1p-18);
}

TENSOR_CASE(every_derivative_of_a_power_holds_at_zero) {
  tensor x = leaf(VECTOR(0, 0, 0, 0, 1e-30)), y = OP(pow, x, VECTOR(0, 1, 2, 3, 1));
  HOLDS(y = derivative(y, x), 0, 1, 0, 0, 1);
  HOLDS(y = derivative(y, x), 0, 0, 2, 0, 0);
  HOLDS(y = derivative(y, x), 0, 0, 0, 6, 0);
  HOLDS(derivative(y, x), 0, 0, 0, 0, 0);

  tensor base = leaf(VECTOR(0, 4)), exponent = leaf(VECTOR(3, 0)), power = OP(pow, base, exponent);
  tensor by_exponent = derivative(power, exponent);
  HOLDS(OP(slice, derivative(by_exponent, exponent), 0, 0, 1, 1), 0);
  HOLDS(derivative(by_exponent, base), 0, 0.25);
  HOLDS(OP(slice, derivative(derivative(power, base), exponent), 0, 0, 1, 1), 0);
  CHECK(fabs(item(OP(slice, derivative(derivative(power, base), exponent), 0, 1, 2, 1)) - 0.25) < 1e-7);
}

TENSOR_CASE(derivatives_of_activations_stay_finite_for_the_largest_arguments) {
  tensor (*const activations[])(gpurdma_scope *, tensor) = {gpurdma_op_gelu, gpurdma_op_gelu_tanh,
                                                            gpurdma_op_silu, gpurdma_op_softplus};
  for (size_t i = 0; i < COUNT(activations); i++) {
    tensor x = leaf(VECTOR(-1e38, -1e20, 1e20, 1e38)), y = activations[i](s, x);
    HOLDS(y, 0, 0, 1e20f, 1e38f);
    HOLDS(y = derivative(y, x), 0, 0, 1, 1);
    HOLDS(y = derivative(y, x), 0, 0, 0, 0);
    HOLDS(derivative(y, x), 0, 0, 0, 0);
  }
}

TENSOR_CASE(an_overflowed_running_variance_gives_nan_and_not_zeros) {
  tensor rows = OP(reshape, VECTOR(3, 3), DIMS(1, 2)), variance = VECTOR(INFINITY, 4);
  tensor normalised = OP(batch_norm, rows, 1, NULL, NULL, VECTOR(1, 1), variance, false, 0.1, 0);
  HOLDS(OP(isnan, normalised), 1, 0);
  HOLDS(OP(slice, normalised, 1, 1, 2, 1), 1);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(products_and_powers_of_integers_are_exact),
                             CASE(a_product_of_integer_matrices_stores_only_its_result),
                             CASE(a_remainder_of_integers_never_traps),
                             CASE(integers_are_compared_unrounded),
                             CASE(sums_means_and_ranges_of_integers_are_exact),
                             CASE(an_item_is_never_rounded),
                             CASE(a_conversion_rounds_once),
                             CASE(half_types_are_summed_in_f32),
                             CASE(a_half_gradient_outlives_a_result_that_underflows),
                             CASE(every_derivative_of_a_power_holds_at_zero),
                             CASE(derivatives_of_activations_stay_finite_for_the_largest_arguments),
                             CASE(an_overflowed_running_variance_gives_nan_and_not_zeros)};
  return run_tensor_cases(cases, COUNT(cases), argc, argv);
}
