/* gpurdma-perf allreduce, alltoall and sendrecv, with the columns of nccl-tests and the group's counters. */
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "group_workload.h"
#include "perf.h"

typedef struct {
  const char *name;
  group_pattern pattern;
  /* Memory of which the group knows nothing: from malloc, or from cuMemAlloc on a GPU. */
  bool is_pointer;
} group_case;

static uint64_t ranks = 2, only_bytes, busy_threads;
static gpurdma_group *group;
static gpurdma_context *context;
static gpurdma_scope *scope;
static gpurdma_group_info place = {.struct_size = sizeof place};
static group_workload work;
static gpurdma_payload input, output;

static double largest(double own) {
  gpurdma_payload payload = {.data = &own, .count = 1, .dtype = GPURDMA_F64};
  TRY(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_MAX, &payload, NULL, NULL));
  return own;
}

static gpurdma_payload allocate(bool is_pointer) {
  if (!is_pointer)
    return (gpurdma_payload){.tensor = gpurdma_op_empty(scope, GPURDMA_F32, &(int64_t){work.count}, 1)};
  gpurdma_payload payload = {.count = work.count, .dtype = GPURDMA_F32};
  if (perf_is_cuda(context))
    PERF_CUDA(cuMemAlloc_v2, (void **, size_t), &payload.data, work.count * sizeof(float));
  else if (!(payload.data = malloc(work.count * sizeof(float))))
    cli_exit(1, "no memory for %zu elements", work.count);
  return payload;
}

static void release(void *data) {
  if (data && perf_is_cuda(context))
    PERF_CUDA(cuMemFree_v2, (void *), data);
  else
    free(data);
}

static void copy(void *to, const void *from) {
  if (!perf_is_cuda(context)) return (void)memcpy(to, from, work.count * sizeof(float));
  PERF_CUDA(cuMemcpy, (void *, const void *, size_t), to, from, work.count * sizeof(float));
  PERF_CUDA(cuStreamSynchronize, (void *), NULL);
}

static void write_to(const gpurdma_payload *payload, const float *values) {
  if (payload->data) return copy(payload->data, values);
  TRY(gpurdma_tensor_write(scope, payload->tensor, values, work.count * sizeof(float)));
  TRY(gpurdma_context_synchronize(context, GPURDMA_TIMEOUT_DEFAULT));
}

static void write_input(const float *values) { write_to(&input, values); }
static void write_output(const float *values) { write_to(&output, values); }

static void read_output(float *values) {
  if (output.data) return copy(values, output.data);
  TRY(gpurdma_tensor_read(scope, output.tensor, work.count * sizeof(float), values));
}

static void run_calls(size_t calls) {
  uint32_t partner = place.rank ^ 1;
  const gpurdma_message swap[] = {{GPURDMA_MESSAGE_SEND, partner, 0, input},
                                  {GPURDMA_MESSAGE_RECEIVE, partner, 0, output}};
  while (calls--) switch (work.pattern) {
      case SUM_IN_PLACE:
        TRY(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &input, NULL, NULL));
        break;
      case SUM:
        TRY(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &input, &output, NULL));
        break;
      case ALL_TO_ALL:
        TRY(gpurdma_group_all_to_all(group, &input, &output, NULL));
        break;
      case PING_PONG:
        if (place.rank < partner) TRY(gpurdma_group_send(group, partner, 0, &input, NULL));
        TRY(gpurdma_group_receive(group, partner, 0, &output, NULL));
        if (place.rank > partner) TRY(gpurdma_group_send(group, partner, 0, &input, NULL));
        break;
      case SWAP:
        TRY(gpurdma_group_send_receive(group, swap, COUNT(swap), NULL));
    }
}

static gpurdma_traffic_counters traffic(void) {
  gpurdma_traffic_counters counted = {.struct_size = sizeof counted};
  TRY(gpurdma_group_counters(group, &counted));
  return counted;
}

/* The least share of its buffer that a rank must send. */
static double bus_share(void) {
  double others = (place.size - 1.0) / place.size;
  return work.pattern == ALL_TO_ALL                            ? others
         : work.pattern == SUM || work.pattern == SUM_IN_PLACE ? 2 * others
                                                               : 1;
}

static void report(const char *name, double us, double wrong, double steps, double sent) {
  static bool has_heading;
  size_t bytes = work.count * sizeof(float);
  double bandwidth = bytes / us / 1e3, over_least = sent / (bus_share() * bytes);
  if (perf.json) {
    perf_report(&(perf_result){name, bytes, us,
                               .more = {{"ranks", .number = place.size},
                                        {"count", .number = work.count},
                                        {"algbw", .number = bandwidth},
                                        {"busbw", .number = bandwidth * bus_share()},
                                        {"wrong", .number = wrong},
                                        {"steps", .number = steps},
                                        {"sent_over_least", .number = over_least}}});
    return;
  }
  if (!has_heading)
    perf_note("%-24s %11s %11s %6s %11s %11s %11s %7s %6s %11s", "case", "size (B)", "count", "type",
              "time (us)", "algbw GB/s", "busbw GB/s", "#wrong", "steps", "sent/least");
  has_heading = true;
  perf_note("%-24s %11zu %11zu %6s %11.2f %11.2f %11.2f %7.0f %6.0f %11.3f", name, bytes, work.count, "float",
            us, bandwidth, bandwidth * bus_share(), wrong, steps, over_least);
}

static void measure(const group_case *test, size_t count) {
  if (test->pattern == ALL_TO_ALL) count += (place.size - count % place.size) % place.size;
  work = (group_workload){test->pattern, count,       place.rank, place.size, write_input,
                          write_output,  read_output, run_calls,  largest,    busy_threads};
  input = allocate(test->is_pointer);
  output = test->pattern == SUM_IN_PLACE ? input : allocate(test->is_pointer);
  double wrong, us = group_time_us(&work, perf.milliseconds, &wrong);
  gpurdma_traffic_counters before = traffic();
  run_calls(1);
  gpurdma_traffic_counters after = traffic();
  double steps = largest(after.steps - before.steps), sent = largest(after.bytes_sent - before.bytes_sent);
  if (place.rank == 0) report(test->name, us, wrong, steps, sent);
  if (wrong) cli_exit(1, "%s of %zu elements gave wrong results", test->name, count);
  if (output.data != input.data) release(output.data);
  release(input.data);
  TRY(gpurdma_scope_reset(scope));
}

/* As mpirun does for its ranks. Two that share a core would take turns for a while. */
static void keep_to_one_core(void) {
  cpu_set_t allowed, own;
  if (sched_getaffinity(0, sizeof allowed, &allowed) || (uint32_t)CPU_COUNT(&allowed) < place.size) return;
  CPU_ZERO(&own);
  for (uint32_t core = 0, seen = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &allowed) && seen++ == place.rank) CPU_SET(core, &own);
  sched_setaffinity(0, sizeof own, &own);
}

static void run_cases(const group_case *cases, size_t count) {
  static const size_t sizes[] = {8, 4 << 10, 64 << 10, 4 << 20, 64 << 20};
  if (ranks < 2 || ranks > 1024) cli_exit(2, "--ranks takes 2 to 1024, not %" PRIu64, ranks);
  if (only_bytes % sizeof(float)) cli_exit(2, "--bytes takes a multiple of 4, not %" PRIu64, only_bytes);
  perf_launch(ranks);
  TRY(gpurdma_group_join(NULL, &group));
  TRY(gpurdma_group_query(group, &place));
  if (place.size < 2 || (cases->pattern == PING_PONG && place.size % 2))
    cli_exit(2, "it cannot run on %u ranks; take an even number", place.size);
  if (place.local_size == place.size) keep_to_one_core();
  TRY(gpurdma_group_context(group, &context));
  TRY(gpurdma_scope_create(context, &scope));
  if (place.rank == 0)
    perf_note("%u ranks on %s, engine %s, provider %s", place.size, perf_is_cuda(context) ? "cuda" : "cpu",
              place.engine_name, place.provider_name);
  for (const group_case *test = cases; test < cases + count; test++) {
    if (!perf_case(test->name)) continue;
    for (size_t i = 0; i < (only_bytes ? 1 : COUNT(sizes)); i++)
      measure(test, (only_bytes ? only_bytes : sizes[i]) / sizeof(float));
  }
  TRY(gpurdma_scope_destroy(scope));
  TRY(gpurdma_context_destroy(context));
  TRY(gpurdma_group_destroy(group));
}

static void run_allreduce(void) {
  static const group_case cases[] = {{"allreduce", SUM_IN_PLACE, false},
                                     {"allreduce_pointer", SUM_IN_PLACE, true},
                                     {"allreduce_apart", SUM, false},
                                     {"allreduce_apart_pointer", SUM, true}};
  run_cases(cases, COUNT(cases));
}

static void run_alltoall(void) {
  static const group_case cases[] = {{"alltoall", ALL_TO_ALL, false}, {"alltoall_pointer", ALL_TO_ALL, true}};
  run_cases(cases, COUNT(cases));
}

static void run_sendrecv(void) {
  static const group_case cases[] = {{"pingpong", PING_PONG, false},
                                     {"pingpong_pointer", PING_PONG, true},
                                     {"swap", SWAP, false},
                                     {"swap_pointer", SWAP, true}};
  run_cases(cases, COUNT(cases));
}

static const cli_flag flags[] = {
    {"ranks", "N", "Processes to start, unless a launcher did (2)", .number = &ranks},
    {"bytes", "N", "One size of a rank's buffer, in place of 8, 4K, 64K, 4M and 64M", .number = &only_bytes},
    {"busy", "N", "Threads that compute beside each rank; times are then means (0)", .number = &busy_threads},
    {0}};

PERF_COMMAND("allreduce", "Sums in place and into another buffer, of tensors and plain pointers", flags,
             run_allreduce)
PERF_COMMAND("alltoall", "A part from each rank to each", flags, run_alltoall)
PERF_COMMAND("sendrecv", "Messages between pairs of ranks, in turn and at once", flags, run_sendrecv)
