/* usage: group_mpi PATTERN MILLISECONDS BUSY_THREADS BYTES...
 * MPI's side of group.py, with the data, timing and check of gpurdma-perf. PATTERN is a case's name there. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../tools/perf/group_workload.h"

static group_workload work;
static float *input, *output;

static double largest(double own) {
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return own;
}

static void write_input(const float *values) { memcpy(input, values, work.count * sizeof *values); }
static void write_output(const float *values) { memcpy(output, values, work.count * sizeof *values); }
static void read_output(float *values) { memcpy(values, output, work.count * sizeof *values); }

static void run_calls(size_t calls) {
  int count = work.count, block = count / work.size, rank = work.rank, partner = rank ^ 1;
  while (calls--) switch (work.pattern) {
      case SUM_IN_PLACE:
        MPI_Allreduce(MPI_IN_PLACE, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case SUM:
        MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case ALL_TO_ALL:
        MPI_Alltoall(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case PING_PONG:
        if (rank < partner) MPI_Send(input, count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD);
        MPI_Recv(output, count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank > partner) MPI_Send(input, count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD);
        break;
      case SWAP:
        MPI_Sendrecv(input, count, MPI_FLOAT, partner, 0, output, count, MPI_FLOAT, partner, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

int main(int argc, char **argv) {
  static const char *const names[] = {[SUM_IN_PLACE] = "allreduce",
                                      [SUM] = "allreduce_apart",
                                      [ALL_TO_ALL] = "alltoall",
                                      [PING_PONG] = "pingpong",
                                      [SWAP] = "swap"};
  group_pattern pattern = 0;
  while (argc > 1 && pattern <= SWAP && strcmp(argv[1], names[pattern])) pattern++;
  if (argc < 5 || pattern > SWAP)
    return fputs("usage: group_mpi PATTERN MILLISECONDS BUSY_THREADS BYTES...\n", stderr), 2;
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (int arg = 4; arg < argc; arg++) {
    size_t count = atol(argv[arg]) / sizeof(float);
    if (pattern == ALL_TO_ALL) count += (size - count % size) % size;
    work = (group_workload){pattern,      count,       rank,      size,    write_input,
                            write_output, read_output, run_calls, largest, atol(argv[3])};
    input = malloc(count * sizeof(float));
    output = pattern == SUM_IN_PLACE ? input : malloc(count * sizeof(float));
    if (!input || !output) MPI_Abort(MPI_COMM_WORLD, 1);
    double wrong, us = group_time_us(&work, atof(argv[2]), &wrong);
    if (wrong) fprintf(stderr, "%g elements are wrong\n", wrong), MPI_Abort(MPI_COMM_WORLD, 1);
    if (rank == 0)
      printf("{\"case\": \"Open MPI\", \"bytes\": %zu, \"us\": %g}\n", count * sizeof(float), us);
    if (output != input) free(output);
    free(input);
  }
  return MPI_Finalize();
}
