/* Arrays of any element type, as plain host memory or as tensors on the group's device. */
#ifndef GPURDMA_TESTS_ARRAYS_H
#define GPURDMA_TESTS_ARRAYS_H

#include "ranks.h"

typedef struct {
  gpurdma_dtype dtype;
  size_t count, bytes;
  void *host;
  gpurdma_payload payload;
} array;

/* Half types take only values that they hold exactly. */
static inline void array_set(array *a, size_t i, double value) {
  float single = (float)value;
  uint32_t bits;
  memcpy(&bits, &single, sizeof bits);
  uint16_t half = (bits >> 16 & 0x8000) | (value ? ((bits & 0x7fffffff) >> 13) - (112 << 10) : 0);
  switch (a->dtype) {
    case GPURDMA_F32:
      ((float *)a->host)[i] = single;
      break;
    case GPURDMA_F64:
      ((double *)a->host)[i] = value;
      break;
    case GPURDMA_F16:
      ((uint16_t *)a->host)[i] = half;
      break;
    case GPURDMA_BF16:
      ((uint16_t *)a->host)[i] = bits >> 16;
      break;
    case GPURDMA_I32:
      ((int32_t *)a->host)[i] = (int32_t)value;
      break;
    case GPURDMA_I64:
      ((int64_t *)a->host)[i] = (int64_t)value;
      break;
    default:
      ((uint8_t *)a->host)[i] = (uint8_t)value;
  }
}

static inline double array_get(const array *a, size_t i) {
  switch (a->dtype) {
    case GPURDMA_F32:
      return ((float *)a->host)[i];
    case GPURDMA_F64:
      return ((double *)a->host)[i];
    case GPURDMA_I32:
      return ((int32_t *)a->host)[i];
    case GPURDMA_I64:
      return (double)((int64_t *)a->host)[i];
    case GPURDMA_F16:
    case GPURDMA_BF16: {
      int half = ((uint16_t *)a->host)[i], fraction = a->dtype == GPURDMA_F16 ? 10 : 7;
      int bias = (1 << (14 - fraction)) - 1, exponent = (half & 0x7fff) >> fraction, one = 1 << fraction;
      double magnitude = exponent ? ldexp(one + half % one, exponent - bias - fraction) : 0;
      return half >> 15 ? -magnitude : magnitude;
    }
    default:
      return ((uint8_t *)a->host)[i];
  }
}

/* `value` gives the elements; null leaves them a pattern that no test expects. */
static inline array array_of(gpurdma_dtype dtype, size_t count, bool as_tensor,
                             double (*value)(uint32_t rank, size_t i)) {
  array a = {.dtype = dtype, .count = count};
  OK(gpurdma_dtype_size(dtype, &a.bytes));
  a.bytes *= count;
  CHECK((a.host = malloc(a.bytes + 1)));
  memset(a.host, 0x7b, a.bytes);
  for (size_t i = 0; value && i < count; i++) array_set(&a, i, value(rank, i));
  a.payload = (gpurdma_payload){.data = a.host, .count = count, .dtype = dtype};
  if (as_tensor) {
    a.payload = (gpurdma_payload){.tensor = gpurdma_op_from_host(scope, dtype, &(int64_t){count}, 1, a.host)};
    OK(gpurdma_scope_status(scope));
  }
  return a;
}

/* Brings a tensor's elements to `host`. */
static inline void array_fetch(array *a) {
  if (a->payload.tensor) OK(gpurdma_tensor_read(scope, a->payload.tensor, a->bytes, a->host));
}

static inline void array_free(array *a) {
  OK(gpurdma_tensor_destroy(a->payload.tensor));
  free(a->host);
}

/* Whole numbers from 0 to 6, so that sums over 32 ranks are exact in every type. */
static inline double digit(uint32_t of_rank, size_t i) {
  return (uint32_t)((i + 1) * 2654435761u + of_rank * 40503u * (i % 5 + 1)) / 4096 % 7;
}

/* Checks that `a` holds what `of_rank` made of `digit`, and frees it. */
static inline void expect_digits(array *a, uint32_t of_rank) {
  array_fetch(a);
  for (size_t i = 0; i < a->count; i++)
    if (array_get(a, i) != digit(of_rank, i))
      FAIL("rank %u: element %zu of %zu is %g, not %g", rank, i, a->count, array_get(a, i),
           digit(of_rank, i));
  array_free(a);
}

#endif
