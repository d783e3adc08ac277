#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "perf.h"
#include "ranks.h"

/* Tells rank 1 which descriptor leads to rank 0. */
static const char CHANNEL_VARIABLE[] = "GPURDMA_PERF_CHANNEL";

static int channel = -1;
static pthread_t watcher;
static bool has_children;

static void check(bool succeeded, const char *what) {
  if (!succeeded) cli_exit(1, "cannot %s: %s", what, strerror(errno));
}

static const char *launchers_rank(void) {
  static const char *const names[] = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"};
  for (size_t i = 0; i < COUNT(names); i++)
    if (getenv(names[i])) return getenv(names[i]);
  /* A batch script has SLURM_PROCID too, but only srun sets the size of a step. */
  const char *tasks = getenv("SLURM_STEP_NUM_TASKS");
  return tasks && atoi(tasks) > 1 ? getenv("SLURM_PROCID") : NULL;
}

/* Rank 0 may be spinning on a queue when a peer fails, so a thread ends it. */
static void *watch_children(void *unused) {
  for (int status; wait(&status) > 0;) {
    if (WIFSIGNALED(status)) fprintf(stderr, "gpurdma-perf: a rank ended: %s\n", strsignal(WTERMSIG(status)));
    if (status) _exit(1);
  }
  return unused;
}

int perf_launch(int ranks) {
  const char *given = launchers_rank();
  if (given) {
    if (getenv(CHANNEL_VARIABLE)) channel = atoi(getenv(CHANNEL_VARIABLE));
    return atoi(given);
  }
  int ends[2];
  check(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), "make a socket pair");
  check(ranks_become_first(ranks), "find a free port");
  if (ranks > 1) {
    /* Unlike the original, the duplicate stays open in the new program. */
    int inherited = dup(ends[1]);
    ranks_set_variable(CHANNEL_VARIABLE, inherited);
    ranks_start(1, perf.argv);
    unsetenv(CHANNEL_VARIABLE);
    close(inherited);
  }
  close(ends[1]);
  for (int rank = 2; rank < ranks; rank++) ranks_start(rank, perf.argv);
  channel = ends[0];
  errno = pthread_create(&watcher, NULL, watch_children, NULL);
  check(!errno, "start a thread");
  has_children = true;
  return 0;
}

bool perf_swap(const void *mine, void *theirs, size_t bytes) {
  if (channel < 0) return false;
  /* In pieces that fit the socket's buffer, since both sides send first. */
  for (size_t done = 0, piece; done < bytes; done += piece) {
    piece = bytes - done < 4096 ? bytes - done : 4096;
    if (send(channel, (const char *)mine + done, piece, MSG_NOSIGNAL) != (ssize_t)piece ||
        recv(channel, (char *)theirs + done, piece, MSG_WAITALL) != (ssize_t)piece)
      cli_exit(1, "the other process has ended");
  }
  return true;
}

void perf_swap_anyhow(const void *mine, void *theirs, size_t bytes) {
  static gpurdma_group *group;
  if (perf_swap(mine, theirs, bytes)) return;
  gpurdma_group_options options = {.struct_size = sizeof options, .device = GPURDMA_DEVICE_CPU};
  gpurdma_group_info info = {.struct_size = sizeof info};
  if (!group) TRY(gpurdma_group_join(&options, &group));
  TRY(gpurdma_group_query(group, &info));
  if (info.size != 2) cli_exit(2, "this command needs 2 ranks, not %u", info.size);
  char both[2 * bytes];
  gpurdma_payload own = {.data = (void *)mine, .count = bytes, .dtype = GPURDMA_U8};
  gpurdma_payload all = {.data = both, .count = 2 * bytes, .dtype = GPURDMA_U8};
  TRY(gpurdma_group_all_gather(group, &own, &all, NULL));
  memcpy(theirs, both + !info.rank * bytes, bytes);
}

void perf_join(void) {
  if (has_children) pthread_join(watcher, NULL);
}
