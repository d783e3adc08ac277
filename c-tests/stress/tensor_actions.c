/* Random calls on scopes and tensors. Most tensors are 4 by 4, so that most calls fit. */
#include "sequences.h"

/* Takes what an op made out of its scope, unless the scope has been reset or destroyed meanwhile. */
static gpurdma_status keep(gpurdma_scope *scope, gpurdma_tensor *made) {
  if (!made) return gpurdma_last_status();
  return put(TENSOR, gpurdma_scope_keep(scope, made), (void **)&made);
}

/* Forgets a scope's failure at once, or nearly every later call on it would fail. */
static gpurdma_status settle(gpurdma_scope *scope, gpurdma_status status) {
  if (status != GPURDMA_OK && status != GPURDMA_ERROR_INTERNAL) gpurdma_scope_reset(scope);
  return status;
}

#define RECORD(op, ...) \
  ({ \
    gpurdma_scope *scope = any(SCOPE); \
    settle(scope, keep(scope, op(scope, __VA_ARGS__))); \
  })

#define RUN(function, ...) \
  ({ \
    gpurdma_scope *scope = any(SCOPE); \
    settle(scope, function(scope, __VA_ARGS__)); \
  })

static gpurdma_status create_scope(void) { return MAKE(SCOPE, gpurdma_scope_create, any(CONTEXT)); }
static gpurdma_status reset_scope(void) { return gpurdma_scope_reset(any(SCOPE)); }
static gpurdma_status retain(void) { return MAKE(TENSOR, gpurdma_tensor_retain, any(TENSOR)); }

static gpurdma_status fill(void) {
  gpurdma_dtype dtype = below(4) ? GPURDMA_F32 : GPURDMA_F32 + below(8);
  return below(2) ? RECORD(gpurdma_op_ones, dtype, GPURDMA_DIMS(4, 4))
                  : RECORD(gpurdma_op_from_host, dtype, GPURDMA_DIMS(4, 4), (double[16]){1});
}

static gpurdma_status over_exchange(void) {
  return RECORD(gpurdma_op_from_exchange, any(EXCHANGE), below(2), GPURDMA_SIDE_HOST + below(2), GPURDMA_F32,
                GPURDMA_DIMS(4, 4));
}

static gpurdma_status parameter(void) { return RECORD(gpurdma_op_parameter, any(TENSOR)); }

static gpurdma_status unary(void) {
  __typeof__(gpurdma_op_exp) *ops[] = {gpurdma_op_tanh, gpurdma_op_copy, gpurdma_op_detach,
                                       gpurdma_op_to_device};
  return RECORD(ops[below(COUNT(ops))], any(TENSOR));
}

static gpurdma_status binary(void) {
  __typeof__(gpurdma_op_add) *ops[] = {gpurdma_op_add, gpurdma_op_mul, gpurdma_op_maximum, gpurdma_op_matmul};
  return RECORD(ops[below(COUNT(ops))], any(TENSOR), any(TENSOR));
}

static gpurdma_status reduce(void) {
  return RECORD(gpurdma_op_sum, any(TENSOR), GPURDMA_DIMS(below(2)), true);
}

static gpurdma_status view(void) {
  return below(2) ? RECORD(gpurdma_op_permute, any(TENSOR), GPURDMA_DIMS(1, 0))
                  : RECORD(gpurdma_op_slice, any(TENSOR), below(2), below(2) ? 0 : 3, INT64_MIN, -1);
}

static gpurdma_status backward(void) { return RUN(gpurdma_tensor_backward, any(TENSOR), NULL, below(2)); }
static gpurdma_status gradient(void) { return RECORD(gpurdma_op_grad, any(TENSOR)); }

static gpurdma_status change_gradient(void) {
  return below(4) ? RUN(gpurdma_tensor_set_requires_grad, any(TENSOR), below(4))
                  : RUN(gpurdma_tensor_zero_grad, any(TENSOR));
}

static gpurdma_status assign(void) { return RUN(gpurdma_tensor_assign, any(TENSOR), any(TENSOR)); }

static gpurdma_status evaluate(void) {
  gpurdma_tensor *pair[] = {any(TENSOR), any(TENSOR)};
  return RUN(gpurdma_tensor_eval, pair, COUNT(pair));
}

static gpurdma_status read_or_write(void) {
  float values[16] = {2};
  return below(2) ? RUN(gpurdma_tensor_read, any(TENSOR), sizeof values, values)
                  : RUN(gpurdma_tensor_write, any(TENSOR), values, sizeof values);
}

static gpurdma_status announce_write(void) { return RUN(gpurdma_tensor_begin_write, any(TENSOR), NULL); }

const action tensor_actions[] = {ACTION(create_scope),
                                 ACTION(reset_scope),
                                 ACTION(retain),
                                 ACTION(fill),
                                 ACTION(over_exchange),
                                 ACTION(parameter),
                                 ACTION(unary),
                                 ACTION(binary),
                                 ACTION(binary),
                                 ACTION(reduce),
                                 ACTION(view),
                                 ACTION(backward),
                                 ACTION(gradient),
                                 ACTION(change_gradient),
                                 ACTION(assign),
                                 ACTION(evaluate),
                                 ACTION(read_or_write),
                                 ACTION(announce_write),
                                 {0}};
