/* Who gets a gradient, and when. */
#include "kit.h"

TENSOR_CASE(gradients_accumulate_until_zeroed) {
  tensor x = leaf(VECTOR(1, 2));
  HOLDS(OP(grad, x), 0, 0);
  OK(gpurdma_tensor_backward(s, OP(mul, x, x), VECTOR(1, 10), 0));
  tensor first = OP(grad, x);
  backward(OP(neg, x));
  HOLDS(OP(grad, x), 1, 39);
  HOLDS(first, 2, 40);
  OK(gpurdma_tensor_zero_grad(s, x));
  HOLDS(OP(grad, x), 0, 0);
  gpurdma_tensor_backward(s, x, VECTOR(1, 2, 3), 0);
  REFUSED(SHAPE, "upstream");
}

TENSOR_CASE(shared_gradients_part_at_a_write) {
  tensor a = leaf(VECTOR(1, 2)), b = leaf(VECTOR(3, 4)), upstream = VECTOR(5, 6);
  OK(gpurdma_tensor_backward(s, OP(add, a, b), upstream, 0));
  OK(gpurdma_tensor_assign(s, OP(grad, a), OP(scalar, 7)));
  HOLDS(upstream, 5, 6);
  OK(gpurdma_tensor_assign(s, upstream, OP(scalar, 0)));
  HOLDS(OP(grad, a), 7, 7);
  HOLDS(OP(grad, b), 5, 6);
}

TENSOR_CASE(no_gradient_is_computed_where_none_is_wanted) {
  char text[1 << 15];
  tensor x = OP(copy, OP(ones, GPURDMA_F32, DIMS(100, 2))), w = leaf(VECTOR(1, 2));
  OK(gpurdma_tensor_eval(s, &x, 1));
  backward(OP(mul, x, w));
  OK(gpurdma_tensor_explain(s, NULL, 0, sizeof text, text, NULL));
  CHECK(strstr(text, "1 step") && strstr(text, "writes 8 bytes"));
  OP(grad, x);
  REFUSED(WRONG_STATE, "requires a gradient");
  leaf(OP(ones, GPURDMA_I32, DIMS(2)));
  REFUSED(SHAPE, "float");
}

TENSOR_CASE(an_intermediate_keeps_its_gradient_on_request) {
  tensor x = leaf(VECTOR(1, 2)), kept = OP(add, x, x), other = OP(mul, kept, kept);
  OK(gpurdma_tensor_set_requires_grad(s, kept, true));
  backward(other);
  HOLDS(OP(grad, kept), 4, 8);
  HOLDS(OP(grad, x), 8, 16);
  OP(grad, other);
  REFUSED(WRONG_STATE, "intermediate");
}

/* The second leaf's earlier gradient has to be evaluated, which fails. Either leaf may come first. */
TENSOR_CASE(a_failed_backward_adds_no_gradient) {
  gpurdma_scope *failing;
  OK(gpurdma_scope_create_unmanaged(context, &failing));
  for (int pending = 0; pending < 2; pending++) {
    tensor x[] = {leaf(VECTOR(1)), leaf(VECTOR(1))}, y = OP(add, x[0], x[1]);
    backward(OP(mul, x[pending], x[pending]));
    OK(gpurdma_fault_inject(GPURDMA_FAULT_ALLOCATION, 0, NULL));
    FAILS(gpurdma_tensor_backward(failing, y, NULL, 0), OUT_OF_MEMORY, "injected");
    backward(y);
    HOLDS(OP(grad, x[pending]), 3);
    HOLDS(OP(grad, x[!pending]), 1);
  }
  OK(gpurdma_scope_destroy(failing));
}

TENSOR_CASE(a_second_backward_needs_a_kept_graph) {
  tensor x = leaf(VECTOR(3)), y = OP(mul, x, x);
  OK(gpurdma_tensor_backward(s, y, NULL, GPURDMA_GRAD_KEEP_GRAPH));
  backward(y);
  HOLDS(OP(grad, x), 12);
  gpurdma_tensor_backward(s, y, NULL, 0);
  REFUSED(WRONG_STATE, "GPURDMA_GRAD_KEEP_GRAPH");
}

TENSOR_CASE(detach_and_no_grad_mode_cut_the_history) {
  tensor x = leaf(VECTOR(3));
  bool was_enabled;
  OK(gpurdma_context_set_grad_enabled(context, false, &was_enabled));
  tensor constant = OP(mul, x, x);
  OK(gpurdma_context_set_grad_enabled(context, was_enabled, NULL));
  CHECK(was_enabled && !info_of(constant).requires_grad);
  backward(OP(mul, OP(mul, constant, OP(detach, x)), x));
  HOLDS(OP(grad, x), 27);
  gpurdma_tensor_assign(s, OP(exp, x), x);
  REFUSED(WRONG_STATE, "history");
}

TENSOR_CASE(a_gradient_can_be_differentiated_again) {
  tensor x = leaf(VECTOR(2, 3)), value = OP(pow, x, OP(scalar, 4));
  const double expected[][2] = {{32, 108}, {48, 108}, {48, 72}, {24, 24}, {0, 0}};
  for (size_t order = 0; order < COUNT(expected); order++) {
    OK(gpurdma_tensor_differentiate(s, value, NULL, &x, 1, GPURDMA_GRAD_DIFFERENTIABLE, &value));
    NEAR(item(OP(slice, value, 0, 0, 1, 1)), expected[order][0], 1e-4);
    NEAR(item(OP(slice, value, 0, 1, 2, 1)), expected[order][1], 1e-4);
  }
  HOLDS(OP(grad, x), 0, 0);
}

TENSOR_CASE(gradients_follow_a_move_between_devices) {
  gpurdma_context_options options = {.struct_size = sizeof options, .device = GPURDMA_DEVICE_CPU};
  gpurdma_context *cpu;
  gpurdma_scope *home;
  OK(gpurdma_context_create(&options, &cpu));
  OK(gpurdma_scope_create(cpu, &home));
  tensor x = gpurdma_op_parameter(home, gpurdma_op_arange(home, GPURDMA_F32, 1, 4, 1));
  tensor moved = OP(to_device, gpurdma_op_add(home, x, x));
  OK(gpurdma_tensor_backward(home, gpurdma_op_to_device(home, OP(mul, moved, moved)), NULL, 0));
  HOLDS(OP(to_device, gpurdma_op_grad(home, x)), 8, 16, 24);
  CHECK(info_of(gpurdma_op_grad(home, x)).device == GPURDMA_DEVICE_CPU);
  if (info_of(moved).device == GPURDMA_DEVICE_CUDA) {
    OP(add, moved, x);
    REFUSED(INVALID_ARGUMENT, "gpurdma_op_to_device");
  }
  OK(gpurdma_scope_destroy(home));
  OK(gpurdma_context_destroy(cpu));
}

typedef struct {
  int forwards, backwards, releases, status;
} calls;

/* Rounds down on the host, which the library cannot do. */
static int32_t floor_forward(gpurdma_scope *scope, const tensor *inputs, size_t count, void *user_data,
                             tensor *output) {
  float values[2];
  CHECK(count == 2);
  ((calls *)user_data)->forwards++;
  OK(gpurdma_tensor_read(scope, inputs[0], sizeof values, values));
  *output =
      gpurdma_op_from_host(scope, GPURDMA_F32, DIMS(2), (float[]){floorf(values[0]), floorf(values[1])});
  return 0;
}

static int32_t floor_backward(gpurdma_scope *scope, const tensor *inputs, size_t count, tensor output,
                              tensor upstream, const bool *wanted, void *user_data, tensor *gradients) {
  calls *seen = user_data;
  CHECK(count == 2 && wanted[0] && !wanted[1]);
  seen->backwards++;
  gradients[0] = gpurdma_op_mul(scope, upstream, gpurdma_op_sub(scope, inputs[0], output));
  return seen->status;
}

static void count_release(void *user_data) { ((calls *)user_data)->releases++; }

TENSOR_CASE(a_custom_op_runs_each_callback_once) {
  calls seen = {0};
  const gpurdma_custom_op custom = {sizeof custom,  "floor",       floor_forward,
                                    floor_backward, count_release, &seen};
  tensor x = leaf(VECTOR(1.5, -2.25)), inputs[] = {x, VECTOR(0)};
  tensor y = OP(custom, &custom, inputs, 2);
  OK(gpurdma_tensor_assign(s, x, OP(scalar, 0)));
  OK(gpurdma_tensor_backward(s, OP(mul, y, y), NULL, GPURDMA_GRAD_KEEP_GRAPH));
  HOLDS(y, 1, -3);
  HOLDS(OP(grad, x), 1, -4.5);
  CHECK(seen.forwards == 1 && seen.backwards == 1 && seen.releases == 0);
  seen.status = 42;
  gpurdma_tensor_backward(s, y, NULL, 0);
  REFUSED(CALLBACK, "floor");
  CHECK(seen.releases == 1);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(gradients_accumulate_until_zeroed),
                             CASE(shared_gradients_part_at_a_write),
                             CASE(no_gradient_is_computed_where_none_is_wanted),
                             CASE(an_intermediate_keeps_its_gradient_on_request),
                             CASE(a_failed_backward_adds_no_gradient),
                             CASE(a_second_backward_needs_a_kept_graph),
                             CASE(detach_and_no_grad_mode_cut_the_history),
                             CASE(a_gradient_can_be_differentiated_again),
                             CASE(gradients_follow_a_move_between_devices),
                             CASE(a_custom_op_runs_each_callback_once)};
  return run_tensor_cases(cases, COUNT(cases), argc, argv);
}
