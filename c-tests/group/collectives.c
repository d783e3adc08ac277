/* Collectives against sums worked out here, on every path that sizes and kinds of memory select. */
#include <sys/resource.h>

#include "arrays.h"

static const gpurdma_dtype TYPES[] = {GPURDMA_F32, GPURDMA_F64, GPURDMA_F16, GPURDMA_BF16,
                                      GPURDMA_I32, GPURDMA_I64, GPURDMA_U8};
/* Nothing, inline, one slot, several rounds, and enough for mapped tensors and GPU slots. */
static const size_t COUNTS[] = {0, 1, 23, 2039, 40009, 300007};

static bool is_nccl(void) { return describe(group).engine == GPURDMA_ENGINE_NCCL; }

static void expect_reduced(array *a, gpurdma_reduction reduction, size_t first) {
  array_fetch(a);
  double tolerance = reduction != GPURDMA_REDUCE_MEAN ? 0 : a->bytes == 2 * a->count ? 0.04 : 1e-6;
  for (size_t i = 0; i < a->count; i++) {
    double sum = 0, most = 0, least = 9;
    for (uint32_t r = 0; r < size; r++) {
      double value = digit(r, first + i);
      sum += value, most = value > most ? value : most, least = value < least ? value : least;
    }
    double expected = (double[]){0, sum, sum / size, most, least}[reduction];
    if (!(fabs(array_get(a, i) - expected) <= tolerance))
      FAIL("rank %u of %u, type %d, reduction %d: element %zu of %zu is %g, not %g", rank, size, a->dtype,
           reduction, i, a->count, array_get(a, i), expected);
  }
  array_free(a);
}

static void check_all_reduce(gpurdma_dtype dtype, size_t count, gpurdma_reduction reduction, bool as_tensor,
                             bool in_place) {
  array in = array_of(dtype, count, as_tensor, digit), out = array_of(dtype, count, as_tensor, NULL);
  OK(gpurdma_group_all_reduce(group, reduction, &in.payload, in_place ? NULL : &out.payload, NULL));
  expect_reduced(in_place ? &in : &out, reduction, 0);
  in_place ? array_free(&out) : expect_digits(&in, rank);
}

static void check_the_others(gpurdma_dtype dtype, size_t count, bool as_tensor) {
  array whole = array_of(dtype, count * size, as_tensor, digit),
        part = array_of(dtype, count, as_tensor, NULL);
  OK(gpurdma_group_reduce_scatter(group, GPURDMA_REDUCE_SUM, &whole.payload, &part.payload, NULL));
  expect_reduced(&part, GPURDMA_REDUCE_SUM, rank * count);

  part = array_of(dtype, count, as_tensor, digit);
  OK(gpurdma_group_all_gather(group, &part.payload, &whole.payload, NULL));
  array_fetch(&whole);
  for (size_t i = 0; i < whole.count; i++) CHECK(array_get(&whole, i) == digit(i / count, i % count));
  array_free(&whole);

  uint32_t root = count % size;
  OK(gpurdma_group_broadcast(group, root, &part.payload, NULL));
  expect_digits(&part, root);
}

static void every_operation(void) {
  for (size_t c = 0; c < COUNT(COUNTS); c++)
    for (int as_tensor = 0; as_tensor < 2; as_tensor++) {
      check_all_reduce(GPURDMA_F32, COUNTS[c], GPURDMA_REDUCE_SUM, as_tensor, true);
      check_all_reduce(GPURDMA_F32, COUNTS[c], GPURDMA_REDUCE_MEAN, as_tensor, false);
      check_the_others(GPURDMA_F32, c < 5 ? COUNTS[c] : size < 4 ? 140009 : 70001, as_tensor);
      OK(gpurdma_group_barrier(group, NULL));
    }
  /* Only some ranks have memory that peers can map, or memory on the GPU. */
  if (!is_nccl()) check_all_reduce(GPURDMA_F32, 300007, GPURDMA_REDUCE_SUM, rank % 2, true);
}

static void every_type(void) {
  for (size_t t = 0; t < COUNT(TYPES); t++) {
    for (gpurdma_reduction reduction = GPURDMA_REDUCE_SUM; reduction <= GPURDMA_REDUCE_MIN; reduction++) {
      if (reduction == GPURDMA_REDUCE_MEAN && t >= 4) continue;
      check_all_reduce(TYPES[t], 263, reduction, true, true);
      check_all_reduce(TYPES[t], 40009, reduction, false, true);
    }
    check_all_reduce(TYPES[t], 1100009 / (t < 2 ? 4 : 1), t < 4 ? GPURDMA_REDUCE_MEAN : GPURDMA_REDUCE_MAX,
                     true, true);
    check_the_others(TYPES[t], 101, true);
  }
  uint8_t flags[] = {rank == 0 ? 7 : 0, 3, 0};
  gpurdma_payload payload = {.data = flags, .count = 3, .dtype = GPURDMA_BOOL};
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MIN, &payload, NULL, NULL));
  CHECK(!flags[0] && flags[1] && !flags[2]);
}

static double rough(uint32_t of_rank, size_t i) {
  return sin(of_rank * 12.9 + i) * pow(10, (of_rank + i) % 7);
}
static double one_large(uint32_t of_rank, size_t i) { return of_rank == i % size ? 256 : 1; }

static void same_bits(void) {
  for (size_t c = 2; c < COUNT(COUNTS); c++) {
    array own = array_of(GPURDMA_F32, COUNTS[c], true, rough),
          first = array_of(GPURDMA_F32, COUNTS[c], false, NULL);
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &own.payload, NULL, NULL));
    array_fetch(&own);
    memcpy(first.host, own.host, own.bytes);
    OK(gpurdma_group_broadcast(group, 0, &first.payload, NULL));
    CHECK(!memcmp(first.host, own.host, own.bytes));
    array_free(&own), array_free(&first);

    /* 256 + 1 is 256 in bf16. */
    if (size % 2 == 0 || is_nccl()) continue;
    own = array_of(GPURDMA_BF16, 2 * COUNTS[c], true, one_large);
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &own.payload, NULL, NULL));
    array_fetch(&own);
    for (size_t i = 0; i < own.count; i++) CHECK(array_get(&own, i) == 255 + size);
    array_free(&own);
  }
}

static void shares_in_place(void) {
  const size_t count = 40009;
  array whole = array_of(GPURDMA_F32, count * size, false, digit);
  gpurdma_payload own = {.data = (float *)whole.host + rank * count, .count = count, .dtype = GPURDMA_F32};
  OK(gpurdma_group_reduce_scatter(group, GPURDMA_REDUCE_MAX, &whole.payload, &own, NULL));
  OK(gpurdma_group_all_gather(group, &own, &whole.payload, NULL));
  expect_reduced(&whole, GPURDMA_REDUCE_MAX, 0);
}

static void in_the_background(void) {
  array arrays[COUNT(COUNTS)];
  gpurdma_request *requests[COUNT(COUNTS)];
  gpurdma_payload token = {.dtype = GPURDMA_U8};
  /* Rank 0 has started them all before any other rank starts one. NCCL's check would wait for those. */
  bool leads = size > 1 && !is_nccl();
  if (leads && rank > 0) OK(gpurdma_group_receive(group, 0, 0, &token, NULL));
  for (size_t c = 0; c < COUNT(COUNTS); c++) {
    arrays[c] = array_of(GPURDMA_F32, COUNTS[c], true, digit);
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &arrays[c].payload, NULL, &requests[c]));
  }
  if (leads && rank == 0) {
    bool done;
    OK(gpurdma_request_poll(requests[1], &done));
    CHECK(!done);
    FAILS(gpurdma_request_wait(requests[1], 5), TIMEOUT, "timed out");
    for (uint32_t peer = 1; peer < size; peer++) OK(gpurdma_group_send(group, peer, 0, &token, NULL));
  }
  OK(gpurdma_request_precede_stream(requests[0]));
  /* Reading comes after the collective without being told to. */
  for (size_t c = COUNT(COUNTS); c-- > 0;) {
    expect_reduced(&arrays[c], GPURDMA_REDUCE_SUM, 0);
    OK(gpurdma_request_wait(requests[c], GPURDMA_TIMEOUT_DEFAULT));
    OK(gpurdma_request_destroy(requests[c]));
  }
}

static void tensors_stay_values(void) {
  gpurdma_tensor *x = gpurdma_op_full(scope, GPURDMA_F32, &(int64_t){1}, 1, 3);
  gpurdma_tensor *twice = gpurdma_op_add(scope, x, x);
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &(gpurdma_payload){.tensor = x}, NULL, NULL));
  double earlier, later;
  OK(gpurdma_tensor_item(scope, twice, &earlier));
  OK(gpurdma_tensor_item(scope, x, &later));
  CHECK(earlier == 6 && later == 3 * size);
}

static void exchange_buffers(void) {
  struct fields {
    float *values;
  } * fields;
  gpurdma_exchange *exchange;
  OK(gpurdma_exchange_create(context, sizeof *fields, &(gpurdma_buffer){.bytes = 16}, 1, NULL, &exchange));
  OK(gpurdma_exchange_host(exchange, (void **)&fields));
  for (int i = 0; i < 4; i++) fields->values[i] = 1;
  gpurdma_payload middle = {
      .exchange = exchange, .side = GPURDMA_SIDE_DEVICE, .dtype = GPURDMA_F32, .first = 1, .count = 2};
  FAILS(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &middle, NULL, NULL), WRONG_STATE, "");
  OK(gpurdma_exchange_to_device(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &middle, NULL, NULL));
  OK(gpurdma_exchange_to_host(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
  OK(gpurdma_exchange_host(exchange, (void **)&fields));
  CHECK(fields->values[0] == 1 && fields->values[1] == size && fields->values[2] == size &&
        fields->values[3] == 1);
  OK(gpurdma_exchange_destroy(exchange));
}

/* Errors that all ranks make alike leave the group as it was. */
static void refusals(void) {
  int32_t numbers[8] = {0};
  gpurdma_payload four = {.data = numbers, .count = 4, .dtype = GPURDMA_I32}, other = four;
  FAILS(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MEAN, &four, NULL, NULL), SHAPE, "float");
  FAILS(gpurdma_group_all_reduce(group, 9, &four, NULL, NULL), INVALID_ARGUMENT, "9 is not");
  FAILS(gpurdma_group_broadcast(group, size, &four, NULL), INVALID_ARGUMENT, "no rank");
  FAILS(gpurdma_group_broadcast(group, 0, &(gpurdma_payload){0}, NULL), INVALID_ARGUMENT, "empty");
  other.data = numbers + 1;
  FAILS(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &four, &other, NULL), INVALID_ARGUMENT,
        "overlap");
  other.count = 3;
  FAILS(gpurdma_group_all_gather(group, &four, &other, NULL), SHAPE, "4 elements and the output 3");
  other.count = SIZE_MAX / 2;
  FAILS(gpurdma_group_broadcast(group, 0, &other, NULL), LIMIT, "count");
  OK(gpurdma_group_barrier(group, NULL));
}

static void everything(void) {
  every_operation();
  same_bits();
  shares_in_place();
  in_the_background();
  tensors_stay_values();
  exchange_buffers();
  refusals();
  if (size == 3) every_type();
  if (getenv("TEST_PROVIDERS") && size >= 3 && rank == 0)
    CHECK(!strcmp(describe(group).provider_name, getenv("TEST_PROVIDERS")));
}

static void results(void) {
  for (uint32_t ranks = 1; ranks <= (is_slow() ? 3 : 8); ranks++) run_group(ranks, everything);
}

static void three_ranks(void) { run_group(3, everything); }

static void one_of_each(void) {
  for (size_t c = 0; c < 5; c++) {
    check_all_reduce(GPURDMA_F32, COUNTS[c], GPURDMA_REDUCE_SUM, c % 2, true);
    check_the_others(GPURDMA_I32, COUNTS[c] / 8, c % 2);
  }
}

static void many_ranks(void) { run_group(32, one_of_each); }
static void seven_ranks(void) { run_group(7, everything); }
static void eleven_ranks(void) { run_group(11, one_of_each); }
static void two_ranks(void) { run_group(2, everything); }

static gpurdma_traffic_counters traffic(void) {
  gpurdma_traffic_counters counted = {.struct_size = sizeof counted};
  OK(gpurdma_group_counters(group, &counted));
  return counted;
}

static uint64_t allocations(void) {
  gpurdma_pool_info pool = {.struct_size = sizeof pool};
  OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &pool));
  return pool.allocations;
}

static void count_costs(void) {
  uint64_t steps = traffic().steps;
  check_all_reduce(GPURDMA_F32, 2, GPURDMA_REDUCE_SUM, false, true);
  CHECK(traffic().steps - steps <= floor(log2(size)) + 2);
  for (int run = 0; run < 4; run++) {
    array a = array_of(GPURDMA_F32, 1 << 19, run % 2, digit);
    uint64_t sent = traffic().bytes_sent, blocks = allocations();
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &a.payload, NULL, NULL));
    NEAR((traffic().bytes_sent - sent) / (2.0 * (size - 1) / size * a.bytes), 1, 0.05);
    /* The share of the result or the journal, which the pool keeps for the next call. */
    CHECK(allocations() - blocks <= (run < 2));
    if (rank != size - 1) a.count = 100;
    rank == size - 1 ? expect_reduced(&a, GPURDMA_REDUCE_SUM, 0) : array_free(&a);
  }
}

static void costs(void) {
  static const uint32_t sizes[] = {2, 3, 7, 16, 32};
  for (size_t i = 0; i < COUNT(sizes); i++) run_group(sizes[i], count_costs);
}

static double processor_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void wait_for_a_sleeper(void) {
  double before = processor_seconds();
  if (rank == 0) sleep(2);
  OK(gpurdma_group_barrier(group, NULL));
  CHECK(processor_seconds() - before < 0.4);
}

static void waiting_ranks_give_up_their_core(void) { run_group(2, wait_for_a_sleeper); }

static void move_over_4_gib(void) {
  size_t count = (4ul << 30) + 4099;
  uint8_t *bytes = malloc(count);
  CHECK(bytes);
  for (size_t i = 0; i < count; i += 4099)
    memset(bytes + i, i / 4099 % 100 + rank, count - i < 4099 ? count - i : 4099);
  struct rusage before, after;
  getrusage(RUSAGE_SELF, &before);
  gpurdma_payload payload = {.data = bytes, .count = count, .dtype = GPURDMA_U8};
  OK(rank ? gpurdma_group_receive(group, 0, 0, &payload, NULL)
          : gpurdma_group_send(group, 1, 0, &payload, NULL));
  getrusage(RUSAGE_SELF, &after);
  CHECK(after.ru_maxrss - before.ru_maxrss < 16 << 10);
  for (size_t i = count; rank && i > 0; i -= i < 997 ? i : 997) bytes[i - 1]++;
  /* To keep the input for a retry, each rank has its part of the result in memory that both map. */
  OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &payload, NULL, NULL));
  getrusage(RUSAGE_SELF, &after);
  CHECK(after.ru_maxrss - before.ru_maxrss < (long)(count >> 10) + (16 << 10));
  for (size_t i = count; i > 0; i -= i < 997 ? i : 997) CHECK(bytes[i - 1] == (i - 1) / 4099 % 100 * 2 + 1);
  free(bytes);
}

static void over_4_gib(void) { run_group(2, move_over_4_gib); }

/* Soft-RoCE's messages hold 8 MiB, and a GPU's slots 32 MiB. */
static void move_many_rounds(void) {
  check_all_reduce(GPURDMA_I64, is_set_to("GPURDMA_DEVICE", "cuda") ? 25000009 : 1200007, GPURDMA_REDUCE_SUM,
                   true, true);
}

static void over_the_message_limit(void) {
  run_group(2, move_many_rounds);
  if (is_set_to("GPURDMA_DEVICE", "cuda")) run_group(3, move_many_rounds);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(results),
                             CASE(two_ranks),
                             CASE(three_ranks),
                             CASE(seven_ranks),
                             CASE(eleven_ranks),
                             CASE(many_ranks),
                             CASE(costs),
                             CASE(waiting_ranks_give_up_their_core),
                             CASE(over_the_message_limit),
                             CASE(over_4_gib)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
