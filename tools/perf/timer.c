#include <stdlib.h>
#include <time.h>

#include "perf.h"

enum { MIN_SAMPLES = 5, MAX_SAMPLES = 4096 };

/* Long enough that reading the clock does not show. */
static const double MIN_SAMPLE_US = 50;

double perf_now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

double perf_median(double *samples, size_t count) {
  qsort(samples, count, sizeof *samples, ascending);
  return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}

typedef struct {
  perf_step *step;
  size_t batch;
  double samples[MAX_SAMPLES];
} series;

static double time_batch(const series *timed, void *state) {
  double start = perf_now_us();
  for (size_t i = 0; i < timed->batch; i++) timed->step(state);
  return perf_now_us() - start;
}

static void warm_up(series *timed, void *state) {
  timed->step(state);
  timed->step(state);
  for (timed->batch = 1; time_batch(timed, state) < MIN_SAMPLE_US;) timed->batch *= 2;
}

/* Returns the number of samples in each series. */
static size_t sample_in_turn(series *all, size_t count, void *state) {
  for (size_t i = 0; i < count; i++) warm_up(&all[i], state);
  double end = perf_now_us() + 1e3 * perf.milliseconds * count;
  size_t taken = 0;
  for (; taken < MIN_SAMPLES || (taken < MAX_SAMPLES && perf_now_us() < end); taken++)
    for (size_t i = 0; i < count; i++) all[i].samples[taken] = time_batch(&all[i], state) / all[i].batch;
  return taken;
}

double perf_time_us(perf_step *step, void *state) {
  series timed = {.step = step};
  return perf_median(timed.samples, sample_in_turn(&timed, 1, state));
}

void perf_compare_us(perf_step *first, perf_step *second, void *state, double *first_us, double *second_us) {
  series both[] = {{.step = first}, {.step = second}};
  size_t taken = sample_in_turn(both, COUNT(both), state);
  *first_us = perf_median(both[0].samples, taken);
  *second_us = perf_median(both[1].samples, taken);
}
