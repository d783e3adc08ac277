#include "group_workload.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MIN_SAMPLES = 5, MAX_SAMPLES = 2048, WARM_UP_CALLS = 3 };

/* Long enough that reading the clock does not show. */
static const double MIN_SAMPLE_US = 100;

/* Each sum in place multiplies the values by the number of ranks. They start near the least normal f32,
 * and are filled in again before they have doubled this often. */
enum { FIRST_EXPONENT = -120, MAX_DOUBLINGS = 230 };

typedef struct {
  const group_workload *work;
  float *values;
  size_t calls, max_calls, wrong;
} trial;

static double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

/* Whole multiples of one power of two, so that a sum is exact in any order. */
static float element(uint32_t rank, size_t i) {
  return (1 + ((uint32_t)((i + 1) * (2 * rank + 1) * 2654435761u) >> 20)) * ldexpf(1, FIRST_EXPONENT);
}

static void fill(trial *t) {
  const group_workload *work = t->work;
  for (size_t i = 0; i < work->count; i++) t->values[i] = -1;
  work->write_output(t->values);
  for (size_t i = 0; i < work->count; i++) t->values[i] = element(work->rank, i);
  work->write_input(t->values);
  t->calls = 0;
}

static double expected(const group_workload *work, size_t i) {
  size_t block = work->count / work->size;
  if (work->pattern == ALL_TO_ALL) return element(i / block, work->rank * block + i % block);
  if (work->pattern == PING_PONG || work->pattern == SWAP) return element(work->rank ^ 1, i);
  double sum = 0;
  for (uint32_t rank = 0; rank < work->size; rank++) sum += element(rank, i);
  return sum;
}

static void check(trial *t) {
  const group_workload *work = t->work;
  double repeats = work->pattern == SUM_IN_PLACE ? t->calls - 1 : 0, growth = pow(work->size, repeats);
  /* Repeated sums are rounded, except between two ranks. */
  double tolerance = repeats * (work->size - 2) * 0x1p-23;
  work->read_output(t->values);
  for (size_t i = 0; i < work->count; i++) {
    double right = expected(work, i) * growth;
    t->wrong += !(fabs(t->values[i] - right) <= tolerance * right);
  }
}

static double time_calls(trial *t, size_t calls) {
  if (t->calls + calls > t->max_calls) {
    check(t);
    fill(t);
    t->work->largest(0);
  }
  t->calls += calls;
  double start = now_us();
  t->work->run(calls);
  return now_us() - start;
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static atomic_bool is_timing;

static void *keep_busy(void *unused) {
  while (is_timing) continue;
  return unused;
}

static pthread_t *start_busy_threads(size_t count) {
  pthread_t *threads = calloc(count + 1, sizeof *threads);
  is_timing = true;
  for (size_t i = 0; i < count; i++)
    if (!threads || pthread_create(&threads[i], NULL, keep_busy, NULL))
      fputs("cannot start a thread\n", stderr), exit(1);
  return threads;
}

static void end_busy_threads(pthread_t *threads, size_t count) {
  is_timing = false;
  for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
  free(threads);
}

double group_time_us(const group_workload *work, double milliseconds, double *wrong) {
  static double samples[MAX_SAMPLES];
  trial t = {.work = work, .values = malloc(work->count * sizeof(float) + 1), .max_calls = SIZE_MAX / 2};
  if (!t.values) perror("malloc"), exit(1);
  if (work->pattern == SUM_IN_PLACE) t.max_calls = MAX_DOUBLINGS / log2(work->size);
  fill(&t);
  time_calls(&t, WARM_UP_CALLS);
  check(&t);
  fill(&t);
  /* The ranks agree on the counts, so that all make the same calls. */
  size_t batch = 1, taken = 0;
  while (-work->largest(-time_calls(&t, batch)) < MIN_SAMPLE_US && 2 * batch <= t.max_calls) batch *= 2;
  pthread_t *busy = start_busy_threads(work->busy_threads);
  for (double end = now_us() + 1e3 * milliseconds; taken + MIN_SAMPLES <= MAX_SAMPLES;) {
    for (int i = 0; i < MIN_SAMPLES; i++) samples[taken++] = time_calls(&t, batch) / batch;
    if (work->largest(now_us() > end)) break;
  }
  end_busy_threads(busy, work->busy_threads);
  check(&t);
  free(t.values);
  *wrong = work->largest(t.wrong);
  qsort(samples, taken, sizeof *samples, ascending);
  double mean = 0;
  for (size_t i = 0; i < taken; i++) mean += samples[i] / taken;
  return work->largest(work->busy_threads ? mean : samples[taken / 2]) / (work->pattern == PING_PONG ? 2 : 1);
}
