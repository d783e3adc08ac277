/* Random broadcast patterns: ranks 2 to 5, round and odd sizes, all float types, strided inputs. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "autograd.h"

typedef unsigned short generator[3];

static int below(generator random, int count) { return (int)(erand48(random) * count); }

/* Sizes with a product of at least `elements`. */
static operand random_space(generator random, double elements) {
  operand space = {.rank = 2 + below(random, 4)};
  double weights[GPURDMA_MAX_RANK], weight_left = 0;
  size_t largest = 0;
  for (size_t axis = 0; axis < space.rank; axis++) {
    weight_left += weights[axis] = 0.05 + erand48(random);
    if (weights[axis] > weights[largest]) largest = axis;
  }
  for (size_t turn = 1; turn <= space.rank; turn++) {
    size_t axis = (largest + turn) % space.rank;
    double size = fmax(2, pow(elements, weights[axis] / weight_left));
    space.sizes[axis] = below(random, 2) ? (int64_t)ceil(size)
                                         : 1ll << (int)(axis == largest ? ceil(log2(size)) : log2(size));
    elements /= space.sizes[axis];
    weight_left -= weights[axis];
  }
  return space;
}

workload autograd_random_workload(uint64_t seed, uint64_t bytes) {
  static const gpurdma_dtype dtypes[] = {GPURDMA_F32, GPURDMA_F32,  GPURDMA_F32,
                                         GPURDMA_F16, GPURDMA_BF16, GPURDMA_F64};
  generator random = {seed * 40503, seed >> 16, 0x9e37};
  for (int i = 0; i < 4; i++) erand48(random);
  workload work = {.dtype = dtypes[below(random, COUNT(dtypes))], .count = 2 + below(random, 3)};
  size_t size;
  TRY(gpurdma_dtype_size(work.dtype, &size));
  operand space = random_space(random, bytes / size * (1 + erand48(random)));

  for (size_t i = 0; i < work.count; i++) {
    work.inputs[i] = space;
    if (i > 0 || below(random, 4) == 0)
      for (size_t axis = 0; axis < space.rank; axis++)
        if (below(random, 2)) work.inputs[i].sizes[axis] = 1;
    int odds = below(random, 10);
    work.inputs[i].storage = odds == 0 ? TRANSPOSED : odds == 1 ? SLICED : DENSE;
  }
  for (size_t axis = 0; axis < space.rank; axis++)
    if (work.inputs[0].sizes[axis] == 1) work.inputs[1].sizes[axis] = space.sizes[axis];

  char *next = work.expression;
  for (size_t i = 0; i < work.count; i++) {
    *next++ = '0' + i;
    if (below(random, 8) == 0) *next++ = "teq"[below(random, 3)];
    if (i > 0) *next++ = "+-**/"[below(random, 5)];
  }
  return work;
}

void autograd_describe(const workload *work, char *text, size_t capacity) {
  static const char *const dtypes[] = {
      [GPURDMA_F32] = "f32", [GPURDMA_F64] = "f64", [GPURDMA_F16] = "f16", [GPURDMA_BF16] = "bf16"};
  static const char *const storages[] = {[DENSE] = "", [TRANSPOSED] = "T", [SLICED] = "S"};
  FILE *out = fmemopen(text, capacity, "w");
  if (!out) cli_exit(1, "out of memory");
  fprintf(out, "%s %s", dtypes[work->dtype], work->expression);
  for (const operand *input = work->inputs; input < work->inputs + work->count; input++) {
    for (size_t axis = 0; axis < input->rank; axis++)
      fprintf(out, "%s%" PRId64, axis ? "," : " [", input->sizes[axis]);
    fprintf(out, "]%s", storages[input->storage]);
  }
  fclose(out);
}
