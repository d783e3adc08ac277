/* usage: allreduce_mpi MILLISECONDS BYTES...
 * MPI's f32 sum in place, timed as `gpurdma-perf allreduce` times ours. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MIN_SAMPLES = 5, MAX_SAMPLES = 2048, MIN_SAMPLE_US = 100 };

static double largest(double own) {
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return own;
}

static double time_sums(float *values, int count, int sums) {
  double start = MPI_Wtime();
  while (sums--) MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  return (MPI_Wtime() - start) * 1e6;
}

static int ascending(const void *a, const void *b) {
  return *(const double *)a < *(const double *)b ? -1 : 1;
}

int main(int argc, char **argv) {
  static double samples[MAX_SAMPLES];
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int arg = 2; arg < argc; arg++) {
    int count = atoi(argv[arg]) / sizeof(float), batch = 1, taken = 0;
    float *values = malloc(count * sizeof *values);
    for (int i = 0; i < count; i++) values[i] = rand() % 4096;
    time_sums(values, count, 3);
    while (-largest(-time_sums(values, count, batch)) < MIN_SAMPLE_US) batch *= 2;
    for (double end = MPI_Wtime() + atof(argv[1]) / 1e3; taken + MIN_SAMPLES <= MAX_SAMPLES;) {
      for (int i = 0; i < MIN_SAMPLES; i++) samples[taken++] = time_sums(values, count, batch) / batch;
      if (largest(MPI_Wtime() > end)) break;
    }
    qsort(samples, taken, sizeof *samples, ascending);
    double us = largest(samples[taken / 2]);
    if (rank == 0) printf("{\"case\": \"Open MPI\", \"bytes\": %s, \"us\": %g}\n", argv[arg], us);
    free(values);
  }
  return MPI_Finalize();
}
