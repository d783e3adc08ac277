#include "ranks.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli.h"

void ranks_set_variable(const char *name, int number) {
  char text[16];
  snprintf(text, sizeof text, "%d", number);
  setenv(name, text, 1);
}

static void set_rank(int rank) {
  ranks_set_variable("RANK", rank);
  ranks_set_variable("LOCAL_RANK", rank);
}

/* 0 if there is none. */
static int free_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return 0;
  bool is_bound = !bind(probe, (void *)&address, size) && !getsockname(probe, (void *)&address, &size);
  close(probe);
  return is_bound ? ntohs(address.sin_port) : 0;
}

bool ranks_become_first(int count) {
  int port = free_port();
  if (!port) return false;
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  ranks_set_variable("MASTER_PORT", port);
  ranks_set_variable("WORLD_SIZE", count);
  ranks_set_variable("LOCAL_WORLD_SIZE", count);
  set_rank(0);
  return true;
}

pid_t ranks_start(int rank, char **argv) {
  /* Under a tool such as valgrind, the link itself leads to the tool. */
  char *program = realpath("/proc/self/exe", NULL);
  if (!program) cli_exit(1, "cannot find this program: %m");
  fflush(NULL);
  set_rank(rank);
  pid_t parent = getpid(), child = fork();
  if (child < 0) cli_exit(1, "cannot start a process: %m");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    execv(program, argv);
    perror(program);
    _exit(127);
  }
  set_rank(0);
  free(program);
  return child;
}
