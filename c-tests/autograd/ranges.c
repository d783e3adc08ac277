/* What a profiler sees of an evaluation. */
#include "kit.h"

char *profiler_ranges(void);

static void expect_ranges(const char *expected) {
  if (strcmp(profiler_ranges(), expected)) FAIL("the profiler saw %s, not %s", profiler_ranges(), expected);
  *profiler_ranges() = 0;
}

static void square(void) {
  tensor a = VECTOR(1, 2, 3);
  HOLDS(OP(mul, a, a), 1, 4, 9);
}

TENSOR_CASE(only_an_expressions_first_evaluation_compiles) {
  square();
  expect_ranges("[gpurdma eval[gpurdma plan and compile]]");
  square();
  expect_ranges("[gpurdma eval]");
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(only_an_expressions_first_evaluation_compiles)};
  return run_tensor_cases(cases, COUNT(cases), argc, argv);
}
