/* Starting the ranks of a job on this host, when no launcher has. */
#ifndef GPURDMA_TOOLS_RANKS_H
#define GPURDMA_TOOLS_RANKS_H

#include <stdbool.h>
#include <sys/types.h>

void ranks_set_variable(const char *name, int number);

/* Sets the variables that make this process rank 0 of `count`, which meet on the loopback interface.
 * Returns false, with errno set, if it cannot listen there. */
bool ranks_become_first(int count);

/* Runs this program again as `rank`, or exits. The new process ends when the calling thread does. */
pid_t ranks_start(int rank, char **argv);

#endif
