/* Subgroups: their ranks, their own tags and calls, and what they share with the whole. */
#include <dirent.h>

#include "arrays.h"

static gpurdma_group *split(gpurdma_group *whole, uint32_t color, int64_t key) {
  gpurdma_group *part;
  OK(gpurdma_group_split(whole, color, key, &part));
  return part;
}

static uint32_t whole_rank(gpurdma_group *part, uint32_t member) {
  OK(gpurdma_group_former_rank(part, member, &member));
  return member;
}

static void expect_sum(gpurdma_group *part, array *a) {
  uint32_t members[MAX_RANKS], count = describe(part).size;
  for (uint32_t member = 0; member < count; member++) members[member] = whole_rank(part, member);
  array_fetch(a);
  for (size_t i = 0; i < a->count; i++) {
    double sum = 0;
    for (uint32_t member = 0; member < count; member++) sum += digit(members[member], i);
    CHECK(array_get(a, i) == sum);
  }
  array_free(a);
}

static int open_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(folder)) count++;
  return closedir(folder), count;
}

/* Rows of two, and columns whose ranks count backwards. */
static void use_a_grid(void) {
  bool shares_all =
      describe(group).engine != GPURDMA_ENGINE_NCCL && describe(group).local_size == size && !is_slow();
  int descriptors = open_descriptors();
  gpurdma_group *row = split(group, rank / 2, 0), *column = split(group, rank % 2, -(int64_t)rank);
  CHECK(!shares_all || open_descriptors() == descriptors);
  CHECK(describe(row).rank == rank % 2 && describe(row).size == 2);
  CHECK(describe(column).rank == size / 2 - 1 - rank / 2 && whole_rank(column, 0) == size - 2 + rank % 2);
  for (size_t count = 3; count < 1000000; count *= 53) {
    array across = array_of(GPURDMA_F32, count, true, digit),
          down = array_of(GPURDMA_F32, count, count % 2, digit);
    gpurdma_request *request;
    OK(gpurdma_group_all_reduce(row, GPURDMA_REDUCE_SUM, &across.payload, NULL, &request));
    OK(gpurdma_group_all_reduce(column, GPURDMA_REDUCE_SUM, &down.payload, NULL, NULL));
    /* Subgroups need not make the same number of calls. */
    if (rank % 2) OK(gpurdma_group_barrier(column, NULL));
    OK(gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT));
    OK(gpurdma_request_destroy(request));
    expect_sum(row, &across), expect_sum(column, &down);
    array first = array_of(GPURDMA_F32, count, true, digit);
    OK(gpurdma_group_broadcast(column, 0, &first.payload, NULL));
    expect_digits(&first, whole_rank(column, 0));
  }

  /* One pair and one tag, in two groups. */
  int64_t numbers[] = {1, 2};
  gpurdma_payload in_whole = {.data = numbers, .count = 1, .dtype = GPURDMA_I64}, in_row = in_whole;
  in_row.data = numbers + 1;
  gpurdma_request *request = NULL;
  gpurdma_envelope got = {.struct_size = sizeof got};
  if (rank % 2) {
    OK(gpurdma_group_send(group, rank - 1, 0, &in_whole, &request));
    OK(gpurdma_group_send(row, 0, 0, &in_row, NULL));
    OK(gpurdma_request_wait(request, GPURDMA_TIMEOUT_DEFAULT));
  } else {
    OK(gpurdma_group_receive_matching(row, 0, 0, GPURDMA_RECEIVE_ANY_RANK, &in_whole, &got, NULL));
    OK(gpurdma_group_receive(group, rank + 1, 0, &in_row, NULL));
    CHECK(got.peer == 1 && numbers[0] == 2 && numbers[1] == 1);
  }
  OK(gpurdma_request_destroy(request));

  gpurdma_window *window;
  uint32_t sender;
  numbers[1] = rank;
  OK(gpurdma_window_create(row, &in_whole, &window));
  OK(gpurdma_window_put(window, !(rank % 2), 0, &in_row, &(uint64_t){0}, NULL));
  OK(gpurdma_window_wait(window, GPURDMA_TIMEOUT_DEFAULT, &sender, NULL));
  CHECK(sender == !(rank % 2) && numbers[0] == (rank ^ 1));
  OK(gpurdma_window_destroy(window));

  /* A subgroup splits again, and outlives the group that it came from. */
  gpurdma_group *rest = split(column, describe(column).rank ? 7 : GPURDMA_NO_COLOR, 0), *survivors;
  CHECK(!rest == !describe(column).rank);
  FAILS(gpurdma_group_shrink(row, &survivors), UNSUPPORTED, "subgroup");
  CHECK(!gpurdma_group_destroy(row) && !gpurdma_group_destroy(column) && !gpurdma_group_destroy(group));
  group = rest;
  if (!rest) return;
  array a = array_of(GPURDMA_F32, 100003, true, digit);
  OK(gpurdma_group_all_reduce(rest, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL));
  expect_sum(rest, &a);
}

static void four_ranks(void) { run_group(4, use_a_grid); }
static void six_ranks(void) { run_group(6, use_a_grid); }

static void call_in_two_orders(void) {
  gpurdma_group *twin = split(group, 0, 0);
  FAILS(gpurdma_group_barrier(rank ? twin : group, NULL), MISMATCH, "in one order");
  OK(gpurdma_group_destroy(twin));
}

static void another_order_is_a_mismatch(void) { run_group(2, call_in_two_orders); }

static void lose_a_member(void) {
  join(60000);
  gpurdma_group *pair = split(group, rank / 2, 0), *survivors;
  OK(gpurdma_group_barrier(group, NULL));
  if (rank == 3) usleep(300000), raise(SIGKILL);
  FAILS(gpurdma_group_barrier(rank == 2 ? pair : group, NULL), PEER_LOST, "rank 3");
  OK(gpurdma_group_shrink(group, &survivors));
  CHECK(!gpurdma_group_destroy(pair) && !gpurdma_group_destroy(group));
  pair = split(group = survivors, rank / 2, 0);
  CHECK(!gpurdma_group_barrier(pair, NULL) && !gpurdma_group_destroy(pair));
  leave();
}

static void a_shrunk_group_splits_again(void) { run_processes(4, 1 << 3, lose_a_member); }

/* Rank 1 leaves the pair, and rank 2 the whole. Each stays connected through its other group. */
static void leave_one_group_of_two(void) {
  join(120000);
  gpurdma_group *pair = split(group, rank / 2, 0), *all = split(group, 0, 0);
  int64_t number = 0;
  gpurdma_payload payload = {.data = &number, .count = 1, .dtype = GPURDMA_I64};
  if (rank == 0) {
    FAILS(gpurdma_group_receive_matching(pair, 0, 0, GPURDMA_RECEIVE_ANY_RANK, &payload, NULL, NULL),
          PEER_LOST, "rank 1 has left");
    FAILS(gpurdma_group_send(pair, 1, 0, &payload, NULL), PEER_LOST, "rank 1 has left");
    FAILS(gpurdma_group_receive(group, 2, 0, &payload, NULL), PEER_LOST, "rank 2 has left");
    FAILS(gpurdma_group_barrier(group, NULL), PEER_LOST, "rank 2 has left");
  }
  OK(gpurdma_group_destroy(pair));
  if (rank == 2) leave();
  OK(gpurdma_group_barrier(all, NULL));
  OK(gpurdma_group_destroy(all));
  if (rank != 2) leave();
}

static void nobody_waits_for_a_rank_that_has_left_one_group(void) {
  run_processes(3, 0, leave_one_group_of_two);
}

/* Ranks 0 and 1 are in a call of the whole when rank 2 leaves it, and then go on in their pair. */
static void go_on_in_a_pair(void) {
  join(120000);
  gpurdma_group *pair = split(group, rank / 2, 0), *all = split(group, 0, 0), *survivors;
  if (rank == 2) {
    FAILS(gpurdma_group_broadcast(group, 7, NULL, NULL), INVALID_ARGUMENT, "");
    usleep(100000), leave();
  } else {
    FAILS(gpurdma_group_barrier(group, NULL), PEER_LOST, "rank 2 has left");
  }
  for (int round = 0; round < 3; round++) OK(gpurdma_group_barrier(round == 1 ? all : pair, NULL));
  OK(gpurdma_group_destroy(all));
  if (rank == 2) {
    EVENTUALLY(gpurdma_group_check(pair) != GPURDMA_OK, 60000);
  } else {
    OK(gpurdma_group_shrink(group, &survivors));
    CHECK(describe(survivors).size == 2 && !gpurdma_group_destroy(survivors));
    leave();
  }
  OK(gpurdma_group_destroy(pair));
}

static void a_call_that_a_rank_has_missed_harms_no_subgroup(void) { run_processes(3, 0, go_on_in_a_pair); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(four_ranks),
                             CASE(six_ranks),
                             CASE(another_order_is_a_mismatch),
                             CASE(a_shrunk_group_splits_again),
                             CASE(a_call_that_a_rank_has_missed_harms_no_subgroup),
                             CASE(nobody_waits_for_a_rank_that_has_left_one_group)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
