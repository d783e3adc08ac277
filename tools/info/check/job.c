#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "ranks.h"

/* Set for the ranks that the check starts by itself. */
static const char STARTED_ALONE[] = "GPURDMA_INFO_STARTED_ALONE";
static const char MEETING_REMEDY[] =
    "Start the same command on every rank. Between hosts, set MASTER_ADDR to rank 0's address, and let "
    "TCP connections through the firewall.";

struct job job;
static gpurdma_group *group;
static pid_t children[MOST_GPUS];
static size_t child_count;
static char last_words[256];

void *allocate_zeros(size_t count, size_t bytes) {
  void *memory = calloc(count, bytes);
  if (!memory) report_abort("the heap is full", "Lower --bytes, or use fewer ranks.");
  return memory;
}

/* A trial that fails waits several times, and so does its cleaning up. */
static unsigned patience_s(void) { return 60 + 12 * options.timeout_s; }

static void give_up(int signal) {
  (void)signal;
  report_last_words(last_words);
  _exit(1);
}

void job_watch(const char *activity) {
  /* The ranks that only wait give up first, and name the one that hangs. */
  unsigned limit = patience_s() + 15;
  alarm(0);
  snprintf(
      last_words, sizeof last_words,
      "FAILED   rank %u hung for %u s in %s\n         Remedy: Look for errors of its drivers in dmesg.\n",
      job.rank, limit, activity);
  signal(SIGALRM, give_up);
  alarm(limit);
}

static gpurdma_status gather(const void *own, size_t bytes, void *all) {
  gpurdma_payload input = {.data = (void *)own, .count = bytes, .dtype = GPURDMA_U8};
  gpurdma_payload output = {.data = all, .count = bytes * job.size, .dtype = GPURDMA_U8};
  return gpurdma_group_all_gather(group, &input, &output, NULL);
}

void job_gather(const void *own, size_t bytes, void *all) {
  if (gather(own, bytes, all) != GPURDMA_OK)
    report_abort(cli_cause(),
                 "If a rank has died, look at its output and at dmesg on its host. If one is out of reach, "
                 "let TCP connections to any port through the firewall.");
}

static int32_t gather_for_library(void *unused, const void *own, size_t bytes, void *all) {
  (void)unused;
  return gather(own, bytes, all);
}

static gpurdma_bootstrap bootstrap = {.struct_size = sizeof bootstrap, .all_gather = gather_for_library};
const gpurdma_bootstrap *job_bootstrap = &bootstrap;

/* A null `transport` is the user's choice. */
static gpurdma_status join_by(const char *transport) {
  /* The variable stays set, since the library's threads may be reading the environment when it is restored.
   */
  const char *given = getenv("GPURDMA_TRANSPORT");
  char users[256];
  snprintf(users, sizeof users, "%s", given ? given : "");
  setenv("GPURDMA_TRANSPORT", transport ? transport : users, 1);
  gpurdma_group_options wishes = {sizeof wishes, .device = GPURDMA_DEVICE_CPU,
                                  .engine = GPURDMA_ENGINE_QUEUE_PAIRS, .timeout_ms = 1000 * patience_s()};
  job_watch("the meeting of the ranks");
  gpurdma_status status = gpurdma_group_join(&wishes, &group);
  setenv("GPURDMA_TRANSPORT", users, 1);
  if (status != GPURDMA_OK) return status;
  gpurdma_group_info info = {.struct_size = sizeof info};
  TRY(gpurdma_group_query(group, &info));
  job.rank = bootstrap.rank = info.rank;
  job.size = bootstrap.size = info.size;
  job.local_rank = info.local_rank;
  job.is_on_one_host = info.local_size == info.size;
  strcpy(job.launcher, info.launcher);
  return GPURDMA_OK;
}

/* Makes this process rank 0 of as many as there are GPUs, since CUDA IPC and NCCL work between processes. */
static void start_ranks(char **argv) {
  inventory own = {0};
  inventory_take(&own);
  unsigned count = own.gpu_count < 2 ? 2 : own.gpu_count;
  unsigned long long secret[2];
  char token[40];
  if (getentropy(secret, sizeof secret)) cli_exit(1, "cannot make a token: %m");
  snprintf(token, sizeof token, "%llx%llx", secret[0], secret[1]);
  setenv("GPURDMA_TOKEN", token, 1);
  setenv(STARTED_ALONE, "1", 1);
  if (!ranks_become_first(count))
    report_abort("cannot listen on 127.0.0.1", "Bring the loopback interface up with `ip link set lo up`.");
  for (unsigned rank = 1; rank < count; rank++) children[child_count++] = ranks_start(rank, argv);
}

void job_join(char **argv) {
  if (gpurdma_environment_check() != GPURDMA_OK) report_abort(cli_cause(), "Correct or unset the variable.");
  gpurdma_status status = GPURDMA_OK;
  if (!getenv(STARTED_ALONE)) {
    /* TCP keeps the ranks in step even if the cards are what is broken. */
    status = join_by("libfabric");
    if (status == GPURDMA_ERROR_UNAVAILABLE) status = join_by(NULL);
    if (status == GPURDMA_OK && job.size == 1) {
      TRY(gpurdma_group_destroy(group));
      start_ranks(argv);
    }
  }
  job.is_alone = getenv(STARTED_ALONE);
  if (job.is_alone) status = join_by("shm");
  if (status != GPURDMA_OK) report_abort(cli_cause(), MEETING_REMEDY);
}

void job_leave(void) {
  job_watch("leaving");
  /* A launcher ends all ranks once one has failed, so none exits before the report is written. */
  gpurdma_group_barrier(group, NULL);
  gpurdma_group_destroy(group);
  for (size_t i = 0; i < child_count; i++) waitpid(children[i], NULL, 0);
}
