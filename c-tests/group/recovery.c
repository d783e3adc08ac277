/* What ranks can count on after a failure: the news, their inputs, and one group at most. */
#include <pthread.h>

#include "arrays.h"

static uint64_t timeout_ms(void) { return getenv("GPURDMA_TEST_WRAPPER") ? 30000 : is_slow() ? 8000 : 1500; }

/* Set before the ranks start. */
static uint32_t victim;
static int victims_signal;
static atomic_int *left;

/* Ranks 0 and 1 leave. Of the others one dies, and the rest wait for it only in short turns. */
static void outlast_the_hubs(void) {
  join(timeout_ms());
  int64_t number = 0;
  gpurdma_payload payload = {.data = &number, .count = 1, .dtype = GPURDMA_I64};
  gpurdma_window *window;
  gpurdma_request *request = NULL;
  OK(gpurdma_window_create(group, &payload, &window));
  if (rank > 1 && rank != victim) OK(gpurdma_group_receive(group, victim, 0, &payload, &request));
  OK(gpurdma_group_barrier(group, NULL));
  if (rank > 1) {
    FAILS(gpurdma_group_receive(group, 1, 0, &payload, NULL), PEER_LOST, "rank 1 has left");
    ++*left;
    EVENTUALLY(*left == 5, 60000);
    if (rank == victim) raise(victims_signal);
    char name[32];
    bool done = false;
    snprintf(name, sizeof name, "rank %u (process", victim);
    if (victims_signal == SIGKILL) EVENTUALLY(gpurdma_request_poll(request, &done) && done, 60000);
    FAILS(gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT), PEER_LOST, name);
    EVENTUALLY(gpurdma_window_wait(window, 0, NULL, NULL) == GPURDMA_ERROR_PEER_LOST, 60000);
    FAILS(gpurdma_group_check(group), PEER_LOST, name);
    gpurdma_group *survivors;
    OK(gpurdma_group_shrink(group, &survivors));
    CHECK(describe(survivors).size == 2);
    OK(gpurdma_group_destroy(survivors));
  }
  OK(gpurdma_request_destroy(request));
  OK(gpurdma_window_destroy(window));
  leave();
  if (rank < 2) ++*left;
}

static void a_loss_is_noticed_whoever_has_left(void) {
  for (int run = 0; run < 4; run++) {
    left = shared_word(), victim = run % 2 ? 2 : 4, victims_signal = run < 2 ? SIGKILL : SIGSTOP;
    run_processes(5, 1u << victim, outlast_the_hubs);
  }
}

static void *die_later(void *microseconds) {
  usleep((uintptr_t)microseconds);
  kill(getpid(), SIGKILL);
  return NULL;
}

static void *stop_the_sleeper(void *unused) {
  usleep(20000 + getpid() % 97 * 100);
  kill(*left, SIGSTOP);
  return unused;
}

static void doom_the_victim(void) {
  pthread_t thread;
  OK(gpurdma_group_barrier(group, NULL));
  if (rank == victim)
    CHECK(!pthread_create(&thread, NULL, die_later, (void *)(uintptr_t)(20000 + getpid() % 97 * 100)));
}

static void shrink(void) {
  gpurdma_group *survivors;
  OK(gpurdma_group_shrink(group, &survivors));
  OK(gpurdma_group_destroy(group));
  group = survivors;
}

static struct reduction {
  size_t count;
  bool as_tensor, scatters;
} reduction;

static double one(uint32_t of_rank, size_t i) { return (void)of_rank, (void)i, 1; }

/* Nearly all the time goes into the calls, so that the victim dies within one. Integers wrap, and never
 * settle. */
static void sum_in_place_until_struck(void) {
  join(timeout_ms());
  array a = array_of(GPURDMA_I32, reduction.count * size, reduction.as_tensor, one);
  gpurdma_payload share = {
      .data = (int32_t *)a.host + rank * reduction.count, .count = reduction.count, .dtype = GPURDMA_I32};
  doom_the_victim();
  uint32_t expected = 1;
  gpurdma_status status;
  while (!(status = reduction.scatters
                        ? gpurdma_group_reduce_scatter(group, GPURDMA_REDUCE_SUM, &a.payload, &share, NULL)
                        : gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL)))
    expected = reduction.scatters ? expected + size - 1 : expected * size;
  FAILS(status, PEER_LOST, "has died");
  array_fetch(&a);
  for (size_t i = 0; i < a.count; i++) {
    uint32_t got = ((uint32_t *)a.host)[i],
             kept = !reduction.scatters || i / reduction.count == rank ? expected : 1;
    if (got != kept) FAIL("rank %u: element %zu of %zu is %u, not %u", rank, i, a.count, got, kept);
  }
  array_free(&a);
  leave();
}

static void a_failed_reduction_keeps_its_input(void) {
  static const struct reduction all[] = {{1000003, true, false},
                                         {1000003, false, false},
                                         {1000003, false, true},
                                         {20011, true, false},
                                         {5, true, false}};
  for (size_t run = 0; run < (is_slow() ? 1 : 3) * COUNT(all); run++) {
    reduction = all[run % COUNT(all)], victim = run % 3;
    /* Two ranks take other paths. */
    uint32_t ranks = run / COUNT(all) == 1 && victim < 2 ? 2 : 3;
    run_processes(ranks, 1u << victim, sum_in_place_until_struck);
  }
}

static size_t bytes_in_use(void) {
  gpurdma_pool_info info = {.struct_size = sizeof info};
  OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &info));
  return info.bytes_in_use;
}

static bool is_cramped;

static void sum_in_place_and_go_on(void) {
  join(timeout_ms());
  array a = array_of(GPURDMA_I32, 4 << 20, true, one);
  size_t before = bytes_in_use();
  if (is_cramped && rank == 1)
    OK(gpurdma_pool_set_memory_limit(context, GPURDMA_POOL_DEVICE, before + (12 << 20)));
  doom_the_victim();
  uint32_t expected = 1;
  while (!gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL)) expected *= size;
  array_fetch(&a);
  for (size_t i = 0; i < a.count; i++) CHECK(((uint32_t *)a.host)[i] == expected);
  OK(gpurdma_pool_set_memory_limit(context, GPURDMA_POOL_DEVICE, SIZE_MAX));
  shrink();
  /* What the failed call left for its peers goes back while the survivors carry on. */
  double deadline = now() + 60;
  for (int32_t is_kept = 1; is_kept;) {
    CHECK(now() < deadline);
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL));
    is_kept = bytes_in_use() > before + (8 << 20);
    gpurdma_payload flag = {.data = &is_kept, .count = 1, .dtype = GPURDMA_I32};
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &flag, NULL, NULL));
  }
  array_free(&a);
  leave();
}

static void a_failed_reduction_needs_little_memory_and_keeps_none(void) {
  for (int run = 0; run < 4; run++) {
    is_cramped = run % 2, victim = 2;
    run_processes(3, 1u << victim, sum_in_place_and_go_on);
  }
}

/* The sleeper is stopped at some point of a call, and wakes when the other has given up, left and used its
 * memory for something else. It must end with its input or with the sum. */
static void sum_in_place_beside_a_sleeper(void) {
  join(getenv("GPURDMA_TEST_WRAPPER") ? 5000 : 400);
  array a = array_of(GPURDMA_I32, 4000037, reduction.as_tensor, one);
  if (rank == victim) *left = getpid();
  OK(gpurdma_group_barrier(group, NULL));
  pthread_t thread;
  if (rank != victim) CHECK(!pthread_create(&thread, NULL, stop_the_sleeper, NULL));
  uint32_t calls = 0;
  while (calls < 31 && !gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL)) calls++;
  array_fetch(&a);
  for (size_t i = 0; i < a.count; i++) CHECK(((uint32_t *)a.host)[i] == 1u << calls);
  array_free(&a);
  if (rank != victim) {
    CHECK(!pthread_join(thread, NULL) && !gpurdma_group_destroy(group));
    group = NULL;
    for (size_t count = a.count; count > a.count / 4; count /= 2)
      free(array_of(GPURDMA_I32, count, true, NULL).host);
    OK(gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT));
    OK(gpurdma_pool_trim(context, GPURDMA_POOL_DEVICE));
    kill(*left, SIGCONT);
  }
  leave();
}

static void a_rank_that_wakes_has_its_input_or_the_result(void) {
  for (int run = 0; run < 6; run++) {
    left = shared_word(), victim = run % 2, reduction.as_tensor = run < 4;
    run_processes(2, 0, sum_in_place_beside_a_sleeper);
  }
}

static void expect_gradient(gpurdma_tensor *parameter, double expected) {
  double least, most;
  gpurdma_tensor *gradient = gpurdma_op_grad(scope, parameter);
  OK(gpurdma_tensor_item(scope, gpurdma_op_min(scope, gradient, NULL, 0, false), &least));
  OK(gpurdma_tensor_item(scope, gpurdma_op_max(scope, gradient, NULL, 0, false), &most));
  if (least != expected || most != expected) FAIL("the gradient is %g to %g, not %g", least, most, expected);
}

/* The victim takes part in the call's first step, and fails at its own first bucket. */
static void reduce_gradients_again(void) {
  join(60000);
  double weight = 1 + victim;
  gpurdma_tensor *all[2];
  for (size_t i = 0; i < COUNT(all); i++) {
    all[i] = gpurdma_op_parameter(
        scope, gpurdma_op_ones(scope, i ? GPURDMA_F32 : GPURDMA_F64, GPURDMA_DIMS(100003)));
    OK(gpurdma_tensor_backward(scope, gpurdma_op_mul(scope, all[i], gpurdma_op_scalar(scope, rank + 1)), NULL,
                               0));
    OK(gpurdma_scope_keep(scope, all[i]));
  }
  if (rank == victim) OK(gpurdma_fault_inject(GPURDMA_FAULT_ALLOCATION, 0, NULL));
  CHECK(gpurdma_group_reduce_gradients(scope, group, all, COUNT(all), GPURDMA_REDUCE_SUM, weight));
  CHECK(strstr(gpurdma_last_error(), "injected fault") && gpurdma_scope_reset(scope));
  for (size_t i = 0; i < COUNT(all); i++) expect_gradient(all[i], rank + 1);
  shrink();
  OK(gpurdma_group_reduce_gradients(scope, group, all, COUNT(all), GPURDMA_REDUCE_SUM, weight));
  for (size_t i = 0; i < COUNT(all); i++) {
    expect_gradient(all[i], 3 * weight);
    OK(gpurdma_tensor_destroy(all[i]));
  }
  leave();
}

static void failed_gradients_can_be_reduced_again(void) {
  for (victim = 0; victim < 2; victim++) run_processes(2, 0, reduce_gradients_again);
}

static gpurdma_status broadcast(gpurdma_tensor *tensor, bool in_the_background) {
  gpurdma_request *request = NULL;
  gpurdma_status status = gpurdma_group_broadcast(group, 1, &(gpurdma_payload){.tensor = tensor},
                                                  in_the_background ? &request : NULL);
  if (request) status = gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT);
  OK(gpurdma_request_destroy(request));
  return status;
}

/* The root only reads its payload, and only rank 0's share lies at the start. */
static void refuse_alike(void) {
  for (int run = 0; run < 4; run++) {
    int64_t rows = run % 2 ? 100003 : 3;
    gpurdma_tensor *x = gpurdma_op_full(scope, GPURDMA_F32, GPURDMA_DIMS(rows, 2), rank);
    gpurdma_tensor *column = gpurdma_op_slice(scope, x, 1, 0, 1, 1);
    gpurdma_tensor *tracked = gpurdma_op_neg(scope, gpurdma_op_parameter(scope, x));
    FAILS(broadcast(column, run / 2), SHAPE, rank == 1 ? "another rank" : "has gaps");
    FAILS(broadcast(tracked, run / 2), WRONG_STATE, rank == 1 ? "another rank" : "has a history");

    array whole = array_of(GPURDMA_F32, rows * size, false, digit);
    gpurdma_payload first = {.data = whole.host, .count = rows, .dtype = GPURDMA_F32};
    const char *words = rank ? "overlap" : "another rank";
    FAILS(gpurdma_group_all_gather(group, &first, &whole.payload, NULL), INVALID_ARGUMENT, words);
    FAILS(gpurdma_group_reduce_scatter(group, GPURDMA_REDUCE_SUM, &whole.payload, &first, NULL),
          INVALID_ARGUMENT, words);
    expect_digits(&whole, rank);

    /* A root may still send what it could not receive. */
    gpurdma_tensor *target = rank == 1 ? column : gpurdma_op_zeros(scope, GPURDMA_F32, &rows, 1);
    double least;
    OK(broadcast(target, run / 2));
    OK(gpurdma_tensor_item(scope, gpurdma_op_min(scope, target, NULL, 0, false), &least));
    CHECK(least == 1);
  }
}

static void a_refusal_on_some_ranks_is_one_on_all(void) { run_group(3, refuse_alike); }

/* For all that the others know, a rank that does not answer is in a group of its own. */
static void shrink_beside_a_silent_rank(void) {
  join(timeout_ms());
  OK(gpurdma_group_barrier(group, NULL));
  if (rank == victim) usleep(200000), raise(victims_signal);
  FAILS(gpurdma_group_barrier(group, NULL), PEER_LOST, "rank");
  gpurdma_group *survivors;
  gpurdma_status status = gpurdma_group_shrink(group, &survivors);
  if (victims_signal == SIGSTOP) FAILS(status, PEER_LOST, "no majority");
  if (victims_signal == SIGKILL) CHECK(status == GPURDMA_OK && describe(survivors).size == 1);
  OK(gpurdma_group_destroy(survivors));
  leave();
}

static void one_of_two_goes_on_only_after_a_death(void) {
  for (int run = 0; run < 4; run++) {
    victim = run % 2, victims_signal = run < 2 ? SIGKILL : SIGSTOP;
    run_processes(2, 1u << victim, shrink_beside_a_silent_rank);
  }
}

static void note_the_end_of_nccl(gpurdma_log_level level, const char *message, void *counts) {
  (void)level;
  ((atomic_int *)counts)[0] += !!strstr(message, "calls ncclCommDestroy");
  ((atomic_int *)counts)[1] += !!strstr(message, "calls ncclCommAbort");
}

/* The root is done as soon as NCCL has taken its data, and exits. */
static void broadcast_and_leave(void) {
  static atomic_int counts[2];
  OK(gpurdma_log_set_callback(GPURDMA_LOG_DEBUG, note_the_end_of_nccl, counts));
  join_with(60000, GPURDMA_GROUP_UNCHECKED_NCCL);
  for (int is_last = 0; is_last < 2; is_last++) {
    array a = array_of(GPURDMA_F32, 200003, true, digit);
    if (rank && is_last) sleep(1);
    OK(gpurdma_group_broadcast(group, 0, &a.payload, NULL));
    expect_digits(&a, 0);
  }
  bool is_nccl = describe(group).engine == GPURDMA_ENGINE_NCCL;
  leave();
  CHECK(counts[0] == is_nccl && counts[1] == 0);
}

static void a_slower_rank_gets_its_data(void) { run_processes(2, 0, broadcast_and_leave); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_loss_is_noticed_whoever_has_left),
                             CASE(a_failed_reduction_keeps_its_input),
                             CASE(failed_gradients_can_be_reduced_again),
                             CASE(a_refusal_on_some_ranks_is_one_on_all),
                             CASE(one_of_two_goes_on_only_after_a_death),
                             CASE(a_slower_rank_gets_its_data),
                             CASE(a_rank_that_wakes_has_its_input_or_the_result),
                             CASE(a_failed_reduction_needs_little_memory_and_keeps_none)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
