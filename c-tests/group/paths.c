/* What the counters say of the data's way: no staging, few registrations and few connections. */
#include <sys/resource.h>

#include "arrays.h"
#include "under_valgrind.h"

static gpurdma_traffic_counters traffic(void) {
  gpurdma_traffic_counters counted = {.struct_size = sizeof counted};
  OK(gpurdma_group_counters(group, &counted));
  return counted;
}

static uint64_t bytes_in_use(void) {
  gpurdma_pool_info pool = {.struct_size = sizeof pool};
  OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &pool));
  return pool.bytes_in_use;
}

static void move_tensors(void) {
  enum { LENGTH = 2000003 };
  array a = array_of(GPURDMA_F32, LENGTH, true, digit), b = array_of(GPURDMA_F32, LENGTH, true, NULL);
  uint64_t registrations = 0;
  for (int round = 0; round < 3; round++) {
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &a.payload, &b.payload, NULL));
    OK(gpurdma_group_broadcast(group, 0, &b.payload, NULL));
    gpurdma_message swap[] = {{GPURDMA_MESSAGE_SEND, !rank, 0, a.payload},
                              {GPURDMA_MESSAGE_RECEIVE, !rank, 0, b.payload}};
    OK(gpurdma_group_send_receive(group, swap, 2, NULL));
    CHECK(!round || traffic().registrations == registrations);
    registrations = traffic().registrations;
  }
  CHECK(traffic().bytes_sent >= 6 * a.bytes && traffic().bytes_staged < 4096);
  /* A registration does not keep a tensor's memory. */
  uint64_t in_use = bytes_in_use();
  expect_digits(&b, !rank), array_free(&a);
  EVENTUALLY(bytes_in_use() <= in_use - 2 * a.bytes, 5000);
}

static void tensors_are_not_staged_and_registered_once(void) { run_group(2, move_tensors); }

static double least_of(gpurdma_tensor *tensor) {
  double least;
  OK(gpurdma_tensor_item(scope, gpurdma_op_min(scope, tensor, NULL, 0, false), &least));
  return least;
}

static void reduce_gradients_in_steps(void) {
  gpurdma_tensor *w = gpurdma_op_parameter(scope, gpurdma_op_ones(scope, GPURDMA_F32, GPURDMA_DIMS(500009)));
  gpurdma_tensor *first = NULL;
  OK(gpurdma_scope_keep(scope, w));
  uint64_t registrations = 0;
  for (int step = 1; step <= 5; step++) {
    OK(gpurdma_tensor_backward(scope, gpurdma_op_mul(scope, w, gpurdma_op_scalar(scope, step + rank)), NULL,
                               0));
    OK(gpurdma_group_reduce_gradients(scope, group, &w, 1, GPURDMA_REDUCE_SUM, 1));
    CHECK(least_of(gpurdma_op_grad(scope, w)) == 2 * step + 1);
    /* A gradient that the program keeps is not written again. */
    if (step == 1) OK(gpurdma_scope_keep(scope, first = gpurdma_op_grad(scope, w)));
    CHECK(least_of(first) == 3);
    CHECK(step <= 2 || traffic().registrations == registrations);
    registrations = traffic().registrations;
    OK(gpurdma_tensor_zero_grad(scope, w));
    OK(gpurdma_scope_reset(scope));
    usleep(20000);
  }
  OK(gpurdma_tensor_destroy(first));
  OK(gpurdma_tensor_destroy(w));
}

static void gradients_are_registered_once(void) { run_group(2, reduce_gradients_in_steps); }

static void allocate_in_place_of_the_buckets(void) {
  const size_t count = 2000003;
  gpurdma_tensor *w = gpurdma_op_parameter(scope, gpurdma_op_ones(scope, GPURDMA_F32, GPURDMA_DIMS(2000003)));
  OK(gpurdma_scope_keep(scope, w));
  for (int step = 0; step < 2; step++) {
    OK(gpurdma_tensor_backward(scope, gpurdma_op_mul(scope, w, gpurdma_op_scalar(scope, 3)), NULL, 0));
    OK(gpurdma_group_reduce_gradients(scope, group, &w, 1, GPURDMA_REDUCE_SUM, 1));
    CHECK(least_of(gpurdma_op_grad(scope, w)) == 6);
    OK(gpurdma_scope_reset(scope));
    gpurdma_pool_info pool = {.struct_size = sizeof pool};
    OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &pool));
    /* There is room for another tensor only once the gradient's has come back. */
    OK(gpurdma_pool_set_memory_limit(context, GPURDMA_POOL_DEVICE, pool.bytes_in_use + count));
    OK(gpurdma_tensor_zero_grad(scope, w));
    gpurdma_tensor *other = gpurdma_op_add(scope, gpurdma_op_detach(scope, w), gpurdma_op_scalar(scope, 1));
    OK(gpurdma_tensor_eval(scope, &other, 1));
    CHECK(least_of(other) == 2);
    OK(gpurdma_scope_reset(scope));
    OK(gpurdma_pool_set_memory_limit(context, GPURDMA_POOL_DEVICE, SIZE_MAX));
  }
  OK(gpurdma_tensor_destroy(w));
}

static void spare_buckets_go_when_memory_is_short(void) { run_group(2, allocate_in_place_of_the_buckets); }

static int spare_descriptors;

static void connect_with_few_descriptors(void) {
  join(60000);
  struct rlimit before, tight;
  CHECK(!getrlimit(RLIMIT_NOFILE, &before));
  int lowest_free = dup(0);
  close(lowest_free);
  tight = before, tight.rlim_cur = lowest_free + spare_descriptors;
  CHECK(!rank || !setrlimit(RLIMIT_NOFILE, &tight));
  gpurdma_status status = gpurdma_group_barrier(group, NULL);
  CHECK(!setrlimit(RLIMIT_NOFILE, &before));
  CHECK(status != GPURDMA_ERROR_TIMEOUT);
  if (status && rank && !strstr(gpurdma_last_error(), "ulimit -n")) FAIL("%s", gpurdma_last_error());
  leave();
}

static void a_lack_of_descriptors_is_named(void) {
  if (RUNNING_ON_VALGRIND) skip("rlimit", "valgrind only imitates the limit, with other errors");
  for (spare_descriptors = 4; spare_descriptors < 10; spare_descriptors++)
    run_processes(2, 0, connect_with_few_descriptors);
}

/* Each host has a rank on either card, and no packet passes between the cards. */
static void sum_across_rails(void) {
  setenv("GPURDMA_NIC", rank % 2 ? "rxe1" : "rxe0", 1);
  join(20000);
  CHECK(!strcmp(describe(group).provider_name, "shm+libfabric"));
  array a = array_of(GPURDMA_F32, 100003, true, digit);
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL));
  array_fetch(&a);
  for (size_t i = 0; i < a.count; i++)
    CHECK(array_get(&a, i) == digit(0, i) + digit(1, i) + digit(2, i) + digit(3, i));
  array_free(&a);
  leave();
}

static void cards_that_do_not_reach_each_other_are_left_out(void) {
  if (!getenv("SOFTROCE_GUEST")) skip("guest", "it runs only under scripts/softroce-vm");
  CHECK(!system("PATH=/usr/sbin:/sbin:$PATH; tc qdisc add dev veth0 root netem loss 100%"));
  pid_t child = fork();
  if (!child) run_processes(4, 0, sum_across_rails), exit(0);
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  CHECK(!system("PATH=/usr/sbin:/sbin:$PATH; tc qdisc del dev veth0 root"));
  CHECK(status == 0);
}

/* malloc gives the same address again, with other pages behind it. */
static void move_fresh_memory(void) {
  for (uint32_t round = 0; round < 4; round++) {
    array a = array_of(GPURDMA_F32, 500009, false, NULL);
    for (size_t i = 0; !rank && i < a.count; i++) array_set(&a, i, digit(round, i));
    OK((rank ? gpurdma_group_receive : gpurdma_group_send)(group, !rank, 0, &a.payload, NULL));
    expect_digits(&a, round);
  }
}

static void freed_memory_is_not_sent_again(void) { run_group(2, move_fresh_memory); }

static atomic_int *target;

static bool is_stopped(pid_t process) {
  char path[64], state = 0;
  snprintf(path, sizeof path, "/proc/%d/stat", process);
  FILE *file = fopen(path, "r");
  CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && !fclose(file));
  return state == 'T';
}

static void reach_a_stopped_rank(void) {
  array memory = array_of(GPURDMA_F32, 100003, true, NULL), own = array_of(GPURDMA_F32, 100003, true, digit);
  gpurdma_window *window;
  OK(gpurdma_window_create(group, &memory.payload, &window));
  /* The first access opens the window, with its owner's help. */
  if (rank == 0) OK(gpurdma_window_get(window, 1, 0, &memory.payload, NULL));
  OK(gpurdma_group_barrier(group, NULL));
  if (rank == 1) {
    *target = getpid();
    raise(SIGSTOP);
  } else {
    EVENTUALLY(*target && is_stopped(*target), 60000);
    OK(gpurdma_window_put(window, 1, 0, &own.payload, NULL, NULL));
    OK(gpurdma_window_get(window, 1, 0, &memory.payload, NULL));
    kill(*target, SIGCONT);
  }
  OK(gpurdma_group_barrier(group, NULL));
  OK(gpurdma_window_destroy(window));
  expect_digits(&memory, 0), array_free(&own);
}

static void a_window_needs_no_thread_of_its_owner(void) {
  target = shared_word();
  run_group(2, reach_a_stopped_rank);
}

static void overwrite(array *a, uint32_t with_digits_of) {
  for (size_t i = 0; i < a->count; i++) array_set(a, i, digit(with_digits_of, i));
  OK(gpurdma_tensor_write(scope, a->payload.tensor, a->host, a->bytes));
}

/* Rank 0 takes its tensor and its window back while rank 1 is stopped in the middle of using them. */
static void take_back_from_a_stopped_rank(void) {
  enum { LENGTH = 1 << 22 };
  array memory = array_of(GPURDMA_F32, LENGTH, true, digit), own = array_of(GPURDMA_F32, LENGTH, true, digit);
  gpurdma_window *window;
  gpurdma_request *request;
  /* The peer keeps its way to a tensor that has been sent. */
  OK((rank ? gpurdma_group_receive : gpurdma_group_send)(group, !rank, 0,
                                                         rank ? &own.payload : &memory.payload, NULL));
  OK(gpurdma_window_create(group, &memory.payload, &window));
  OK(gpurdma_window_get(window, !rank, 0, &own.payload, NULL));
  OK(gpurdma_group_barrier(group, NULL));
  if (rank == 1) {
    *target = getpid();
    while (*target) gpurdma_window_put(window, 0, 0, &own.payload, NULL, NULL);
  } else {
    EVENTUALLY(*target, 60000);
    pid_t sleeper = *target;
    usleep(50000), kill(sleeper, SIGSTOP);
    EVENTUALLY(is_stopped(sleeper), 60000);
    OK(gpurdma_window_get(window, 1, 0, &own.payload, &request));
    gpurdma_request_wait(request, 50);
    OK(gpurdma_request_destroy(request));
    OK(gpurdma_window_destroy(window));
    window = NULL;
    overwrite(&own, 3), overwrite(&memory, 3);
    *target = 0;
    kill(sleeper, SIGCONT);
  }
  OK(gpurdma_group_barrier(group, NULL));
  OK(gpurdma_window_destroy(window));
  if (rank == 0) expect_digits(&memory, 3), expect_digits(&own, 3);
  if (rank == 1) array_free(&memory), array_free(&own);
}

static void a_rank_that_wakes_lands_no_late_byte_and_goes_on(void) {
  target = shared_word();
  run_group(2, take_back_from_a_stopped_rank);
}

static void sum_among_many(void) {
  array a = array_of(GPURDMA_BF16, 40009, true, digit);
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MEAN, &a.payload, NULL, NULL));
  int64_t most[] = {traffic().connections, traffic().mailbox_bytes};
  gpurdma_payload counters = {.data = most, .count = COUNT(most), .dtype = GPURDMA_I64};
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &counters, NULL, NULL));
  if (rank == 0)
    printf("%u ranks: at most %ld connections, and a mailbox of %ld bytes\n", size, (long)most[0],
           (long)most[1]);
  /* As the model in hierarchy.rs has it, for eight ranks on each host. */
  CHECK(most[0] == 24);
  OK(gpurdma_group_broadcast(group, size - 1, &a.payload, NULL));
  array_fetch(&a);
  for (size_t i = rank; i < a.count; i += 7) {
    double sum = 0;
    for (uint32_t peer = 0; peer < size; peer++) sum += digit(peer, i);
    NEAR(array_get(&a, i), sum / size, 1.0 / 64);
  }
  array_free(&a);
  CHECK(traffic().connections <= size / 2 && traffic().mailbox_bytes < 16 << 20);
  OK(gpurdma_group_barrier(group, NULL));
}

static void sixty_four_ranks_have_few_connections(void) { run_group(64, sum_among_many); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(tensors_are_not_staged_and_registered_once),
                             CASE(freed_memory_is_not_sent_again),
                             CASE(a_window_needs_no_thread_of_its_owner),
                             CASE(a_rank_that_wakes_lands_no_late_byte_and_goes_on),
                             CASE(gradients_are_registered_once),
                             CASE(spare_buckets_go_when_memory_is_short),
                             CASE(a_lack_of_descriptors_is_named),
                             CASE(cards_that_do_not_reach_each_other_are_left_out),
                             CASE(sixty_four_ranks_have_few_connections)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
