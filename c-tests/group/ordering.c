/* Neither starting an operation nor ordering a stream after it waits for the other ranks, on the CPU and on
 * NCCL. */
#include "arrays.h"

enum { PATIENCE_MS = 30000, ROUNDS = 3 };

/* How often rank 0 has come back from the calls that must not block. The others start only after that. */
static atomic_int *returns;
static int turn;
static atomic_bool has_passed;

static void await_rank_0(void) {
  turn++;
  if (rank) EVENTUALLY(*returns >= turn, PATIENCE_MS);
}

static void note_passing(void *unused) { (void)unused, has_passed = true; }

typedef gpurdma_request *starter(array *in, array *out);

static gpurdma_request *start_max(array *in, array *out) {
  gpurdma_request *request;
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &in->payload, &out->payload, &request));
  return request;
}

/* Rank 1 blocks instead, which does not make it another call. */
static gpurdma_request *start_max_on_rank_0(array *in, array *out) {
  if (rank == 0) return start_max(in, out);
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &in->payload, &out->payload, NULL));
  return NULL;
}

static void finish(gpurdma_request *request) {
  if (request) OK(gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT));
  OK(gpurdma_request_destroy(request));
}

static gpurdma_request *start_swap(array *in, array *out) {
  gpurdma_request *request;
  gpurdma_message swap[] = {{GPURDMA_MESSAGE_SEND, !rank, 0, in->payload},
                            {GPURDMA_MESSAGE_RECEIVE, !rank, 0, out->payload}};
  OK(gpurdma_group_send_receive(group, swap, COUNT(swap), &request));
  return request;
}

static void order_after(starter *start, size_t count, bool as_tensor) {
  array in = array_of(GPURDMA_F32, count, as_tensor, digit),
        out = array_of(GPURDMA_F32, count, as_tensor, NULL);
  gpurdma_stream *stream;
  OK(gpurdma_context_stream(context, &stream));
  /* NCCL waits for the other ranks when it first needs a connection. */
  if (is_set_to("GPURDMA_ENGINE", "nccl")) finish(start(&in, &out));
  for (int round = 0; round < ROUNDS; round++) {
    array_free(&out), out = array_of(GPURDMA_F32, count, as_tensor, NULL);
    array_fetch(&out);
    OK(gpurdma_context_synchronize(context, PATIENCE_MS));
    await_rank_0();
    has_passed = false;
    gpurdma_request *request = start(&in, &out);
    if (request) OK(gpurdma_request_precede_stream(request));
    OK(gpurdma_stream_launch_host(stream, note_passing, NULL));
    if (rank == 0) {
      usleep(30000);
      CHECK(!has_passed);
      ++*returns;
    }
    /* Nothing but the library's threads moves it on. */
    EVENTUALLY(has_passed, PATIENCE_MS);
    finish(request);
    array_fetch(&out);
    for (size_t i = 0; i < count; i++)
      CHECK(array_get(&out, i) == (start == start_swap ? digit(!rank, i) : fmax(digit(0, i), digit(1, i))));
  }
  OK(gpurdma_stream_destroy(stream));
  array_free(&in), array_free(&out);
}

static void order_after_each_kind(void) {
  for (int kind = 0; kind < 8; kind++)
    order_after(kind & 4 ? start_swap : start_max, kind & 2 ? 300007 : 5, kind & 1);
}

static void run_ordered(uint32_t ranks, void (*body)(void)) {
  returns = shared_word();
  run_group(ranks, body);
}

static void a_stream_waits_and_the_host_does_not(void) { run_ordered(2, order_after_each_kind); }

static void order_after_reductions(void) {
  for (int kind = 0; kind < 4; kind++)
    order_after(kind & 2 ? start_max_on_rank_0 : start_max, kind & 1 ? 300007 : 5, true);
}

static void a_stream_waits_for_a_reduction(void) { run_ordered(2, order_after_reductions); }

static void give_up_a_receive(void) {
  float value;
  gpurdma_request *request;
  gpurdma_payload payload = {.data = &value, .count = 1, .dtype = GPURDMA_F32};
  OK(gpurdma_group_receive(group, !rank, 0, &payload, &request));
  OK(gpurdma_request_precede_stream(request));
  FAILS(gpurdma_context_synchronize(context, 30), TIMEOUT, "");
  OK(gpurdma_request_destroy(request));
  OK(gpurdma_context_synchronize(context, PATIENCE_MS));
  OK(gpurdma_group_barrier(group, NULL));
}

static void a_stream_goes_on_when_its_request_is_destroyed(void) { run_group(2, give_up_a_receive); }

/* What the stream finds in `a` after the request, without the host waiting for that. */
static array seen_after(gpurdma_request *request, array *a, array seen) {
  if (request) OK(gpurdma_request_precede_stream(request));
  OK(gpurdma_tensor_assign(scope, seen.payload.tensor, a->payload.tensor));
  array_fetch(&seen);
  return seen;
}

static enum { OTHER_REDUCTION, OTHER_COUNT, OTHER_OPERATION, CLASHES } clash;
static bool is_in_place;

static void disagree_in_the_background(void) {
  size_t count = clash == OTHER_COUNT && rank ? 20011 : 40009;
  array in = array_of(GPURDMA_F32, 40009, true, digit), out = array_of(GPURDMA_F32, 40009, true, digit);
  gpurdma_request *request;
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &in.payload, &out.payload, &request));
  finish(request);
  array_free(&in), in = array_of(GPURDMA_F32, count, true, digit);
  array_free(&out), out = array_of(GPURDMA_F32, count, true, digit);
  array *result = is_in_place ? &in : &out, seen = array_of(GPURDMA_F32, count, true, NULL);
  await_rank_0();
  gpurdma_reduction reduction = clash == OTHER_REDUCTION && rank ? GPURDMA_REDUCE_MEAN : GPURDMA_REDUCE_SUM;
  gpurdma_status status =
      clash == OTHER_OPERATION && rank
          ? gpurdma_group_barrier(group, &request)
          : gpurdma_group_all_reduce(group, reduction, &in.payload, &result->payload, &request);
  if (rank == 0) ++*returns;
  if (!status && is_set_to("GPURDMA_ENGINE", "nccl") && clash != OTHER_OPERATION) {
    seen = seen_after(request, result, seen);
    expect_digits(&seen, rank);
  } else {
    array_free(&seen);
  }
  const char *words[] = {"(mean)", "of 20011 f32", "a barrier"};
  FAILS(status ? status : gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT), MISMATCH, words[clash]);
  OK(gpurdma_request_destroy(request));
  expect_digits(&in, rank), expect_digits(&out, rank);
}

static void a_mismatch_leaves_the_output_as_it_was(void) {
  for (clash = 0; clash < CLASHES; clash++) {
    is_in_place = clash == OTHER_COUNT;
    run_ordered(2, disagree_in_the_background);
  }
}

/* Rank 2 cannot receive into a column. Rank 1 could, and has started by then. */
static void refuse_behind_the_others(void) {
  array a = array_of(GPURDMA_F32, 40009, true, digit);
  gpurdma_tensor *both =
      gpurdma_op_parameter(scope, gpurdma_op_zeros(scope, GPURDMA_F32, GPURDMA_DIMS(40009, 2)));
  gpurdma_payload column = {.tensor = gpurdma_op_slice(scope, gpurdma_op_detach(scope, both), 1, 0, 1, 1)};
  gpurdma_request *request;
  gpurdma_status status = gpurdma_group_broadcast(group, 0, rank == 2 ? &column : &a.payload, &request);
  if (!status && is_set_to("GPURDMA_ENGINE", "nccl")) {
    array seen = seen_after(request, &a, array_of(GPURDMA_F32, a.count, true, NULL));
    expect_digits(&seen, rank);
  }
  FAILS(status ? status : gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT), SHAPE, "");
  OK(gpurdma_request_destroy(request));
  /* Only the root can see that its whole is too small. */
  array small = array_of(GPURDMA_F32, 7, true, digit);
  for (int is_scatter = 0; is_scatter < 2; is_scatter++) {
    status = is_scatter ? gpurdma_group_scatter(group, 1, &small.payload, &a.payload, &request)
                        : gpurdma_group_gather(group, 1, &a.payload, &small.payload, &request);
    FAILS(status ? status : gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT), SHAPE, "");
    OK(gpurdma_request_destroy(request));
  }
  expect_digits(&small, rank);
  OK(gpurdma_group_barrier(group, NULL));
  expect_digits(&a, rank);
  a = array_of(GPURDMA_F32, 40009, true, digit);
  OK(gpurdma_group_broadcast(group, 1, &a.payload, NULL));
  expect_digits(&a, 1);
}

static void a_refusal_leaves_the_output_and_the_group(void) { run_group(3, refuse_behind_the_others); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_stream_waits_and_the_host_does_not), CASE(a_stream_waits_for_a_reduction),
                             CASE(a_stream_goes_on_when_its_request_is_destroyed),
                             CASE(a_mismatch_leaves_the_output_as_it_was),
                             CASE(a_refusal_leaves_the_output_and_the_group)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
