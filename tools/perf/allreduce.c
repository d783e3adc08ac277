/* gpurdma-perf allreduce: an f32 sum in place, with the columns of nccl-tests and the group's counters. */
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

#include "perf.h"

enum { MIN_SAMPLES = 5, MAX_SAMPLES = 2048 };

/* Long enough that reading the clock does not show. */
static const double MIN_SAMPLE_US = 100;

static uint64_t ranks = 2, only_bytes;
static gpurdma_group *group;
static gpurdma_context *context;
static gpurdma_scope *scope;
static gpurdma_group_info place = {.struct_size = sizeof place};

/* Whole numbers, so that their sum is exact in any order. */
static float element(uint32_t rank, size_t i) {
  return (uint32_t)((i + 1) * (2 * rank + 1) * 2654435761u) >> 20;
}

static double largest(double own) {
  gpurdma_payload payload = {.data = &own, .count = 1, .dtype = GPURDMA_F64};
  TRY(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &payload, NULL, NULL));
  return own;
}

static double time_sums(const gpurdma_payload *payload, size_t sums) {
  double start = perf_now_us();
  for (size_t i = 0; i < sums; i++)
    TRY(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, payload, NULL, NULL));
  return perf_now_us() - start;
}

/* The slowest rank's median. The ranks agree on the counts, so that all make the same calls. */
static double median_us(const gpurdma_payload *payload) {
  static double samples[MAX_SAMPLES];
  size_t batch = 1, taken = 0;
  time_sums(payload, 3);
  while (-largest(-time_sums(payload, batch)) < MIN_SAMPLE_US) batch *= 2;
  for (double end = perf_now_us() + 1e3 * perf.milliseconds; taken + MIN_SAMPLES <= MAX_SAMPLES;) {
    for (int i = 0; i < MIN_SAMPLES; i++) samples[taken++] = time_sums(payload, batch) / batch;
    if (largest(perf_now_us() > end)) break;
  }
  return largest(perf_median(samples, taken));
}

static gpurdma_traffic_counters traffic(void) {
  gpurdma_traffic_counters counted = {.struct_size = sizeof counted};
  TRY(gpurdma_group_counters(group, &counted));
  return counted;
}

static void report(const char *name, size_t count, double us, double wrong, double steps, double sent) {
  static bool has_heading;
  size_t bytes = count * sizeof(float);
  double bus_share = 2.0 * (place.size - 1) / place.size, bandwidth = bytes / us / 1e3;
  double over_least = sent ? sent / (bus_share * bytes) : 0;
  if (perf.json) {
    perf_report(&(perf_result){name, bytes, us,
                               .more = {{"ranks", .number = place.size},
                                        {"count", .number = count},
                                        {"algbw", .number = bandwidth},
                                        {"busbw", .number = bandwidth * bus_share},
                                        {"wrong", .number = wrong},
                                        {"steps", .number = steps},
                                        {"sent_over_least", .number = over_least}}});
    return;
  }
  if (!has_heading)
    perf_note("%-18s %11s %11s %6s %6s %5s %11s %11s %11s %7s %6s %11s", "case", "size (B)", "count", "type",
              "redop", "root", "time (us)", "algbw GB/s", "busbw GB/s", "#wrong", "steps", "sent/least");
  has_heading = true;
  perf_note("%-18s %11zu %11zu %6s %6s %5d %11.2f %11.2f %11.2f %7.0f %6.0f %11.3f", name, bytes, count,
            "float", "sum", -1, us, bandwidth, bandwidth * bus_share, wrong, steps, over_least);
}

/* Sums fresh values once, and counts the elements that come out wrong. */
static size_t count_wrong(gpurdma_tensor *tensor, const gpurdma_payload *payload, size_t count) {
  size_t bytes = count * sizeof(float), wrong = 0;
  float *values = malloc(bytes);
  if (!values) cli_exit(1, "no memory for %zu bytes", bytes);
  for (size_t i = 0; i < count; i++) values[i] = element(place.rank, i);
  TRY(gpurdma_tensor_write(scope, tensor, values, bytes));
  time_sums(payload, 1);
  TRY(gpurdma_tensor_read(scope, tensor, bytes, values));
  for (size_t i = 0; i < count; i++) {
    float sum = 0;
    for (uint32_t rank = 0; rank < place.size; rank++) sum += element(rank, i);
    wrong += values[i] != sum;
  }
  free(values);
  return wrong;
}

static void measure(const char *name, size_t count, bool as_pointer) {
  gpurdma_tensor *tensor = gpurdma_op_empty(scope, GPURDMA_F32, &(int64_t){count}, 1);
  gpurdma_payload payload = {.tensor = tensor};
  /* The group then knows nothing of the memory, as with malloc's or cudaMalloc's. */
  if (as_pointer) {
    payload = (gpurdma_payload){.count = count, .dtype = GPURDMA_F32};
    TRY(gpurdma_tensor_begin_write(scope, tensor, &payload.data));
  }
  size_t wrong = count_wrong(tensor, &payload, count);
  double us = median_us(&payload);
  gpurdma_traffic_counters before = traffic();
  wrong += count_wrong(tensor, &payload, count);
  gpurdma_traffic_counters after = traffic();
  double steps = largest(after.steps - before.steps), sent = largest(after.bytes_sent - before.bytes_sent);
  double most_wrong = largest(wrong);
  if (place.rank == 0) report(name, count, us, most_wrong, steps, sent);
  if (most_wrong) cli_exit(1, "%s of %zu elements gave wrong sums", name, count);
  TRY(gpurdma_scope_reset(scope));
}

/* As mpirun does for its ranks. Two that share a core would take turns for a while. */
static void keep_to_one_core(void) {
  cpu_set_t allowed, own;
  if (sched_getaffinity(0, sizeof allowed, &allowed) || (uint32_t)CPU_COUNT(&allowed) < place.local_size)
    return;
  CPU_ZERO(&own);
  for (uint32_t core = 0, seen = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &allowed) && seen++ == place.local_rank) CPU_SET(core, &own);
  sched_setaffinity(0, sizeof own, &own);
}

static void run(void) {
  static const size_t sizes[] = {8, 64 << 10, 4 << 20, 64 << 20};
  static const char *const cases[] = {"allreduce", "allreduce_pointer"};
  if (ranks < 2 || ranks > 1024) cli_exit(2, "--ranks takes 2 to 1024, not %" PRIu64, ranks);
  if (only_bytes % sizeof(float)) cli_exit(2, "--bytes takes a multiple of 4, not %" PRIu64, only_bytes);
  perf_launch(ranks);
  TRY(gpurdma_group_join(NULL, &group));
  TRY(gpurdma_group_query(group, &place));
  keep_to_one_core();
  TRY(gpurdma_group_context(group, &context));
  TRY(gpurdma_scope_create(context, &scope));
  if (place.rank == 0)
    perf_note("%u ranks on %s, engine %s, provider %s", place.size, perf_is_cuda(context) ? "cuda" : "cpu",
              place.engine_name, place.provider_name);
  for (size_t c = 0; c < COUNT(cases); c++) {
    if (!perf_case(cases[c])) continue;
    for (size_t i = 0; i < (only_bytes ? 1 : COUNT(sizes)); i++)
      measure(cases[c], (only_bytes ? only_bytes : sizes[i]) / sizeof(float), c == 1);
  }
  TRY(gpurdma_scope_destroy(scope));
  TRY(gpurdma_context_destroy(context));
  TRY(gpurdma_group_destroy(group));
}

static const cli_flag flags[] = {
    {"ranks", "N", "Processes to start, unless a launcher did (2)", .number = &ranks},
    {"bytes", "N", "One size, in place of 8, 64K, 4M and 64M", .number = &only_bytes},
    {0}};

PERF_COMMAND("allreduce", "All-reduce of tensors and of plain pointers", flags, run)
