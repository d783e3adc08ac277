/* Runs a function in several processes. The parent makes no handles, so that its children may. */
#ifndef GPURDMA_TESTS_RANKS_H
#define GPURDMA_TESTS_RANKS_H

#include <arpa/inet.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "races.h"

EXPECT_RACES(PEER_ACCESS)

enum { MAX_RANKS = 64 };

/* This process's. */
static uint32_t rank, size;
static gpurdma_group *group;
static gpurdma_context *context;
static gpurdma_scope *scope;

static inline double now(void) { return now_ms() / 1e3; }

static inline bool is_set_to(const char *name, const char *value) {
  return getenv(name) && !strcmp(getenv(name), value);
}

/* Where starting a process takes seconds, tests take fewer group sizes and longer time-outs. */
static inline bool is_slow(void) {
  return is_set_to("GPURDMA_DEVICE", "cuda") || !is_set_to("GPURDMA_PROVIDER", "shm") ||
         getenv("GPURDMA_TEST_WRAPPER");
}

static inline void set_number(const char *name, long number) {
  char text[24];
  snprintf(text, sizeof text, "%ld", number);
  setenv(name, text, 1);
}

static inline struct sockaddr_in loopback(int port) {
  return (struct sockaddr_in){
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* A socket on a free port, which becomes MASTER_PORT. */
static inline int take_port(void) {
  struct sockaddr_in address = loopback(0);
  socklen_t length = sizeof address;
  int taken = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!bind(taken, (void *)&address, length) && !getsockname(taken, (void *)&address, &length));
  set_number("MASTER_PORT", ntohs(address.sin_port));
  return taken;
}

/* A zero that the ranks started after this all see. */
static inline atomic_int *shared_word(void) {
  return mmap(NULL, sizeof(atomic_int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static inline pid_t start_rank(uint32_t own, uint32_t ranks, void (*body)(void)) {
  fflush(NULL);
  pid_t child = fork();
  CHECK(child >= 0);
  if (child) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  set_number("RANK", rank = own);
  set_number("WORLD_SIZE", size = ranks);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  /* TEST_RANKS_PER_HOST spreads the ranks over make-believe hosts, and Soft-RoCE's two cards. */
  if (getenv("TEST_RANKS_PER_HOST")) {
    uint32_t host = rank / atoi(getenv("TEST_RANKS_PER_HOST"));
    set_number("GPURDMA_HOST_ID", host);
    if (getenv("TEST_SOFT_ROCE")) setenv("GPURDMA_NIC", host % 2 ? "rxe1" : "rxe0", 1);
  }
  /* NCCL takes ranks on one GPU only if it thinks that they are on different hosts. */
  set_number("NCCL_HOSTID", rank);
  body();
  uint64_t handles;
  OK(gpurdma_handle_count(&handles));
  CHECK(handles == 0);
  exit(0);
}

/* All must succeed, except that those in the mask `victims` must end by SIGKILL. Stopped ones get it last. */
static inline void await_ranks(const pid_t *children, uint32_t ranks, uint64_t victims) {
  for (int of_victims = 0; of_victims < 2; of_victims++)
    for (uint32_t i = 0; i < ranks; i++) {
      if ((victims >> i & 1) != (uint32_t)of_victims) continue;
      int status;
      if (of_victims) kill(children[i], SIGKILL);
      CHECK(waitpid(children[i], &status, 0) == children[i]);
      if (WIFEXITED(status) && WEXITSTATUS(status) == 77) exit(77);
      if (status != (of_victims ? SIGKILL : 0)) FAIL("rank %u of %u ended with status %#x", i, ranks, status);
    }
}

static inline void run_processes(uint32_t ranks, uint32_t victims, void (*body)(void)) {
  pid_t children[MAX_RANKS];
  close(take_port());
  for (uint32_t i = 0; i < ranks; i++) children[i] = start_rank(i, ranks, body);
  await_ranks(children, ranks, victims);
}

static inline gpurdma_group_info describe(gpurdma_group *described) {
  gpurdma_group_info info = {.struct_size = sizeof info};
  OK(gpurdma_group_query(described, &info));
  return info;
}

static inline void enter(gpurdma_group *joined) {
  group = joined;
  rank = describe(group).rank;
  size = describe(group).size;
  OK(gpurdma_group_context(group, &context));
  OK(gpurdma_scope_create(context, &scope));
}

static inline void join_with(uint64_t timeout_ms, uint32_t flags) {
  gpurdma_group_options options = {.struct_size = sizeof options, .timeout_ms = timeout_ms, .flags = flags};
  gpurdma_group *joined;
  gpurdma_status status = gpurdma_group_join(&options, &joined);
  if (status == GPURDMA_ERROR_UNAVAILABLE && strstr(gpurdma_last_error(), "no NCCL"))
    skip("nccl", gpurdma_last_error());
  OK(status);
  enter(joined);
}

static inline void join(uint64_t timeout_ms) { join_with(timeout_ms, 0); }

static inline void leave(void) {
  OK(gpurdma_scope_destroy(scope));
  OK(gpurdma_context_destroy(context));
  OK(gpurdma_group_destroy(group));
}

static void (*member_body)(void);

static inline void be_member(void) {
  join(120000);
  member_body();
  leave();
}

/* Runs `body` on each rank of a new group. */
static inline void run_group(uint32_t ranks, void (*body)(void)) {
  member_body = body;
  run_processes(ranks, 0, be_member);
}

#endif
