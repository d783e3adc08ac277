/* Tensors over exchange buffers: the same bytes, and the right values through moves and loans. */
#include "kit.h"

/* Buffers are filled with one small byte, so multiplying the elements multiplies each byte. */
enum { ELEMENTS = 20000, BYTES = 4 * ELEMENTS };

static gpurdma_context *cpu;
static gpurdma_scope *on_device, *on_host;
static gpurdma_exchange *exchange;

static void set_up(void) {
  const gpurdma_context_options options = {.struct_size = sizeof options, .device = GPURDMA_DEVICE_CPU};
  OK(gpurdma_context_create(&options, &cpu));
  OK(gpurdma_scope_create(cpu, &on_host));
  OK(gpurdma_scope_create(context, &on_device));
  exchange = make_sample(BYTES, 0);
}

static void tear_down(void) {
  OK(gpurdma_scope_reset(on_host));
  OK(gpurdma_scope_reset(on_device));
  OK(gpurdma_exchange_destroy(exchange));
  OK(gpurdma_scope_destroy(on_host));
  OK(gpurdma_scope_destroy(on_device));
  OK(gpurdma_context_destroy(cpu));
}

static gpurdma_tensor *over(gpurdma_scope *scope, size_t buffer) {
  gpurdma_side side = scope == on_host ? GPURDMA_SIDE_HOST : GPURDMA_SIDE_DEVICE;
  return gpurdma_op_from_exchange(scope, exchange, buffer, side, GPURDMA_I32, (int64_t[]){ELEMENTS}, 1);
}

static gpurdma_tensor *times(gpurdma_scope *scope, gpurdma_tensor *tensor, int factor) {
  return gpurdma_op_mul(scope, tensor, gpurdma_op_integer(scope, factor));
}

static bool holds(gpurdma_scope *scope, gpurdma_tensor *tensor, int byte) {
  static int32_t values[ELEMENTS];
  OK(gpurdma_tensor_read(scope, tensor, BYTES, values));
  return all_are(values, byte, BYTES);
}

/* In a scope of its own, since a failure sticks. */
static gpurdma_status try_to(bool write, gpurdma_context *owner, gpurdma_tensor *tensor) {
  gpurdma_scope *scope;
  OK(gpurdma_scope_create(owner, &scope));
  write ? (void)gpurdma_tensor_assign(scope, tensor, gpurdma_op_integer(scope, 0))
        : (void)times(scope, tensor, 2);
  gpurdma_status status = gpurdma_scope_status(scope);
  OK(gpurdma_scope_destroy(scope));
  return status;
}
#define READ(owner, tensor) try_to(false, owner, tensor)
#define WRITE(owner, tensor) try_to(true, owner, tensor)

static void send(void) { OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS)); }
static void fetch(void) { OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS)); }

static void a_tensor_is_the_buffer_itself(void) {
  set_up();
  const void *address;
  OK(gpurdma_tensor_begin_read(on_host, over(on_host, BOTH), &address));
  CHECK(address == host_of(exchange)->nested.both);
  send();
  uint64_t copies = counters().copies;
  OK(gpurdma_tensor_begin_read(on_device, over(on_device, SCRATCH), &address));
  CHECK(address == lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY)->scratch && counters().copies == copies);
  tear_down();
}

static void a_tensor_works_only_while_its_side_owns_the_exchange(void) {
  set_up();
  gpurdma_tensor *host = over(on_host, BOTH), *device = over(on_device, BOTH);
  FAILS(READ(context, device), WRONG_STATE, "is on the host");
  send();
  FAILS(READ(cpu, host), WRONG_STATE, "is on the device");
  FAILS(WRITE(cpu, host), WRONG_STATE, "is on the device");
  lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY);
  OK(READ(context, device));
  FAILS(WRITE(context, device), WRONG_STATE, "lent read-only");
  lend(exchange, NULL, GPURDMA_LOAN_MUTABLE);
  FAILS(READ(context, device), WRONG_STATE, "lent mutably");
  stall(main_stream);
  OK(gpurdma_exchange_to_host_async(exchange, NULL, 0));
  FAILS(READ(context, device), WRONG_STATE, "moving to the host");
  FAILS(READ(cpu, host), WRONG_STATE, "moving to the host");
  resume();
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  CHECK(holds(on_host, host, 2));
  tear_down();
}

static void a_tensor_follows_its_buffer_and_results_keep_their_values(void) {
  set_up();
  gpurdma_tensor *host = over(on_host, BOTH), *device = over(on_device, BOTH);
  gpurdma_tensor *before_host_write = times(on_host, host, 2);
  memset(host_of(exchange)->nested.both, 3, BYTES);
  gpurdma_tensor *before_return = times(on_host, host, 2);
  send();
  gpurdma_tensor *before_loan = times(on_device, device, 3);
  device_fill(other_stream, lend(exchange, other_stream, GPURDMA_LOAN_MUTABLE)->nested.both, 5, BYTES);
  OK(gpurdma_exchange_end_loan(exchange, other_stream));
  gpurdma_tensor *before_second_trip = times(on_device, device, 3);
  CHECK(holds(on_device, device, 5));
  fetch();
  CHECK(holds(on_host, host, 5));
  memset(host_of(exchange)->nested.both, 7, BYTES);
  send();
  CHECK(holds(on_device, device, 7));
  CHECK(holds(on_host, before_host_write, 4) && holds(on_host, before_return, 6));
  CHECK(holds(on_device, before_loan, 9) && holds(on_device, before_second_trip, 15));
  tear_down();
}

static void deferred_assignments_travel_with_the_next_move(void) {
  set_up();
  OK(gpurdma_tensor_assign(on_host, over(on_host, INPUT), times(on_host, over(on_host, BOTH), 4)));
  OK(gpurdma_exchange_to_device_async(exchange, other_stream, 0));
  OK(gpurdma_tensor_assign(on_device, over(on_device, OUTPUT), times(on_device, over(on_device, INPUT), 2)));
  OK(gpurdma_exchange_to_host_async(exchange, other_stream, 0));
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->output, 16, BYTES));

  send();
  OK(gpurdma_tensor_assign(on_device, over(on_device, SCRATCH), times(on_device, over(on_device, INPUT), 2)));
  CHECK(
      device_all_are(other_stream, lend(exchange, other_stream, GPURDMA_LOAN_READ_ONLY)->scratch, 16, BYTES));
  tear_down();
}

static void reading_tensors_costs_no_copy(void) {
  set_up();
  send();
  fetch();
  uint64_t copies = counters().copies;
  send();
  gpurdma_tensor *lazy = times(on_device, over(on_device, INPUT), 6);
  fetch();
  CHECK(counters().copies == copies + 1 && holds(on_device, lazy, 6));
  tear_down();
}

static void moves_wait_for_enqueued_tensor_work(void) {
  set_up();
  send();
  gpurdma_tensor *input = over(on_device, INPUT), *output = over(on_device, OUTPUT);
  /* The first round loads the kernels, which CUDA may not do beside a stalled stream. */
  for (int round = 0; round < 2; round++) {
    if (round) stall(main_stream);
    OK(gpurdma_tensor_assign(on_device, output, times(on_device, input, 8 + round)));
    OK(gpurdma_tensor_eval(on_device, NULL, 0));
  }
  OK(gpurdma_exchange_to_host_async(exchange, other_stream, 0));
  FAILS(gpurdma_exchange_wait(exchange, 20), TIMEOUT, "20 ms");
  resume();
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->output, 9, BYTES));

  /* The next batch must not overtake a kernel that still reads this one. */
  send();
  gpurdma_tensor *result = NULL;
  for (int round = 0; round < 2; round++) {
    if (round) stall(main_stream);
    result = times(on_device, input, 10 + round);
    OK(gpurdma_tensor_eval(on_device, &result, 1));
  }
  OK(gpurdma_exchange_to_host_async(exchange, other_stream, 0));
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  memset(host_of(exchange)->input, 3, BYTES);
  OK(gpurdma_exchange_to_device_async(exchange, other_stream, 0));
  FAILS(gpurdma_exchange_wait(exchange, 20), TIMEOUT, "20 ms");
  resume();
  CHECK(holds(on_device, result, 11) && holds(on_device, input, 3));
  tear_down();
}

static void backward_uses_the_batch_that_forward_saw(void) {
  set_up();
  const int64_t shape[] = {2};
  memcpy(host_of(exchange)->input, (float[]){3, 5}, 2 * sizeof(float));
  send();
  gpurdma_scope *s = on_device;
  gpurdma_tensor *batch =
      gpurdma_op_from_exchange(s, exchange, INPUT, GPURDMA_SIDE_DEVICE, GPURDMA_F32, shape, 1);
  gpurdma_tensor *weight = gpurdma_op_parameter(s, gpurdma_op_full(s, GPURDMA_F32, shape, 1, 2));
  gpurdma_tensor *loss = gpurdma_op_sum(s, gpurdma_op_mul(s, batch, weight), NULL, 0, false);
  double value;
  OK(gpurdma_tensor_item(s, loss, &value));
  fetch();
  memset(host_of(exchange)->input, 0, BYTES);
  send();
  float gradient[2];
  OK(gpurdma_tensor_backward(s, loss, NULL, 0));
  OK(gpurdma_tensor_read(s, gpurdma_op_grad(s, weight), sizeof gradient, gradient));
  CHECK(value == 16 && gradient[0] == 3 && gradient[1] == 5);
  tear_down();
}

static void tensors_outlive_resizes_and_their_exchange_safely(void) {
  set_up();
  gpurdma_tensor *moved = over(on_host, BOTH), *neighbour = over(on_host, INPUT);
  gpurdma_tensor *before_resize = times(on_host, moved, 2);
  OK(gpurdma_exchange_resize(exchange, BOTH, 10 * BYTES));
  FAILS(READ(cpu, moved), WRONG_STATE, "moved to other memory");
  CHECK(holds(on_host, before_resize, 4) && holds(on_host, over(on_host, BOTH), 2));

  void *mine = memset(malloc(BYTES), 6, BYTES);
  OK(gpurdma_exchange_adopt(exchange, OUTPUT, mine, NULL, BYTES));
  gpurdma_tensor *adopted = over(on_host, OUTPUT), *device = over(on_device, INPUT);
  gpurdma_tensor *before_destroy = times(on_host, adopted, 2);
  OK(gpurdma_exchange_destroy(exchange));
  free(memset(mine, 0, BYTES));
  exchange = make_sample(BYTES, 0);
  memset(host_of(exchange)->input, 66, BYTES);
  FAILS(READ(cpu, adopted), WRONG_STATE, "belonged to the caller");
  FAILS(READ(context, device), WRONG_STATE, "was destroyed");
  CHECK(holds(on_host, neighbour, 1) && holds(on_host, before_destroy, 12));
  tear_down();
}

static gpurdma_status try_over(size_t buffer, gpurdma_side side, int64_t elements) {
  gpurdma_op_from_exchange(on_host, exchange, buffer, side, GPURDMA_I32, &elements, 1);
  return gpurdma_scope_reset(on_host);
}

static void what_does_not_fit_is_refused(void) {
  set_up();
  OK(try_over(BOTH, GPURDMA_SIDE_HOST, 0));
  FAILS(try_over(BOTH, GPURDMA_SIDE_HOST, ELEMENTS + 1), SHAPE, "needs 80004 bytes");
  FAILS(try_over(BOTH, 0, 1), INVALID_ARGUMENT, "GPURDMA_SIDE_*");
  FAILS(try_over(4, GPURDMA_SIDE_HOST, 1), INVALID_ARGUMENT, "no buffer 4");
  FAILS(try_over(SCRATCH, GPURDMA_SIDE_HOST, 1), INVALID_ARGUMENT, "no host side");
  if (on_gpu) FAILS(try_over(BOTH, GPURDMA_SIDE_DEVICE, 1), INVALID_ARGUMENT, "is on cuda:0");
  tear_down();
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_tensor_is_the_buffer_itself),
                             CASE(a_tensor_works_only_while_its_side_owns_the_exchange),
                             CASE(a_tensor_follows_its_buffer_and_results_keep_their_values),
                             CASE(deferred_assignments_travel_with_the_next_move),
                             CASE(reading_tensors_costs_no_copy),
                             CASE(moves_wait_for_enqueued_tensor_work),
                             CASE(backward_uses_the_batch_that_forward_saw),
                             CASE(tensors_outlive_resizes_and_their_exchange_safely),
                             CASE(what_does_not_fit_is_refused)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
