/* The data, the timing and the check of a group's benchmarks. bench/group_mpi.c runs the same code over MPI.
 */
#ifndef GPURDMA_TOOLS_PERF_GROUP_WORKLOAD_H
#define GPURDMA_TOOLS_PERF_GROUP_WORKLOAD_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
  SUM_IN_PLACE,
  SUM,
  ALL_TO_ALL,
  /* Ranks 2k and 2k + 1 send to each other in turn. A call is the round trip, and half its time counts. */
  PING_PONG,
  /* They send to each other at once. */
  SWAP,
} group_pattern;

/* A library with an input and an output of `count` f32 on each rank. In place, they are the same. */
typedef struct {
  group_pattern pattern;
  size_t count;
  uint32_t rank, size;
  void (*write_input)(const float *values);
  void (*write_output)(const float *values);
  void (*read_output)(float *values);
  void (*run)(size_t calls);
  /* Over all ranks. */
  double (*largest)(double own);
  /* How many threads compute beside each rank. */
  size_t busy_threads;
} group_workload;

/* The slowest rank's median time of a call, or with busy threads its mean, since those delay few calls but by
 * much. `wrong` counts the elements that timed calls got wrong, on the
 * rank that has most. */
double group_time_us(const group_workload *work, double milliseconds, double *wrong);

#endif
