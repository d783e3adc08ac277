/* Joining and splitting on networks as clusters have them, built in namespaces of the test's own. */
#include <errno.h>
#include <sched.h>
#include <sys/mount.h>

#include "ranks.h"

/* This namespace's own address besides loopback. */
#define OUTSIDE "192.0.2.1"

static void write_file(const char *path, const char *text) {
  FILE *file = fopen(path, "w");
  CHECK(file && fputs(text, file) >= 0 && !fclose(file));
}

static void run(const char *command) { CHECK(!system(command)); }

/* Gives this process its own version of a file. */
static void replace(const char *path, const char *text) {
  char copy[] = "/tmp/gpurdma-test-XXXXXX";
  CHECK(!close(mkstemp(copy)) && !unshare(CLONE_NEWNS));
  write_file(copy, text);
  CHECK(!mount(copy, path, "none", MS_BIND, NULL) && !unlink(copy));
}

static void isolate(void) {
  char users[32], groups[32];
  snprintf(users, sizeof users, "0 %u 1", geteuid());
  snprintf(groups, sizeof groups, "0 %u 1", getegid());
  if (unshare(CLONE_NEWNET | CLONE_NEWNS)) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWNS)) skip("namespaces", strerror(errno));
    write_file("/proc/self/uid_map", users), write_file("/proc/self/setgroups", "deny"),
        write_file("/proc/self/gid_map", groups);
  }
  CHECK(!mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
  run("ip link set lo up && ip address add " OUTSIDE " dev lo");
  replace("/etc/nsswitch.conf", "hosts: files\n");
}

static gpurdma_status try_join(uint64_t timeout_ms) {
  return gpurdma_group_join(
      &(gpurdma_group_options){.struct_size = sizeof(gpurdma_group_options), .timeout_ms = timeout_ms},
      &group);
}

/* The shrink shows that the ranks can reach each other too, without rank 0. */
static void meet(void) {
  join(20000);
  OK(gpurdma_group_barrier(group, NULL));
  if (rank) {
    gpurdma_group *survivors;
    FAILS(gpurdma_group_barrier(group, NULL), PEER_LOST, "rank 0 has left");
    OK(gpurdma_group_shrink(group, &survivors));
    CHECK(describe(survivors).size == size - 1);
    OK(gpurdma_group_destroy(survivors));
  }
  leave();
}

static void learn_the_name_late(void) {
  replace("/etc/hosts", "");
  setenv("MASTER_ADDR", "head:29500", 1);
  FAILS(try_join(60000), INVALID_ARGUMENT, "\"head:29500\"");
  setenv("MASTER_ADDR", "head", 1);
  if (rank) FAILS(try_join(100), TIMEOUT, "rank 0");
  pid_t service = rank ? fork() : -1;
  if (!service) usleep(500000), write_file("/etc/hosts", OUTSIDE " head\n"), _exit(0);
  if (!rank) sleep(1);
  meet();
}

/* Rank 0 never learns its own. */
static void a_name_that_resolves_late(void) { run_processes(3, 0, learn_the_name_late); }

/* As Debian sets up a host's own name. */
static void see_another_address(void) {
  replace("/etc/hosts", rank < 2 ? "127.0.1.1 head\n" : OUTSIDE " head\n");
  setenv("MASTER_ADDR", "head", 1);
  meet();
}

static void a_name_that_differs_between_hosts(void) {
  setenv("LOCAL_WORLD_SIZE", "2", 1);
  run_processes(4, 0, see_another_address);
  unsetenv("LOCAL_WORLD_SIZE");
  run_processes(4, 0, see_another_address);
}

/* Slurm's list is sorted, and its first node has no route to it here. */
static void start_under_slurm(void) {
  replace("/etc/hosts", "198.51.100.1 node08\n" OUTSIDE " node09\n");
  unsetenv("RANK"), unsetenv("WORLD_SIZE"), unsetenv("MASTER_ADDR");
  set_number("SLURM_PROCID", rank), set_number("SLURM_STEP_NUM_TASKS", size);
  setenv("SLURM_STEP_NODELIST", "node[08-09]", 1);
  meet();
}

static void rank_0_on_a_later_node(void) { run_processes(3, 0, start_under_slurm); }

static void stay_on_one_host(void) {
  replace("/etc/hosts", OUTSIDE " head\n");
  setenv("MASTER_ADDR", "head", 1), set_number("LOCAL_WORLD_SIZE", size);
  if (rank) EVENTUALLY(!system("ss -Hltn | grep -q ."), 60000);
  if (rank) run("! ss -Hltun | grep -v ' 127.0.0.1:'");
  join(20000);
  run("! ss -Hltun | grep -v ' 127.0.0.1:'");
  OK(gpurdma_group_barrier(group, NULL));
  leave();
}

static void one_host_listens_on_loopback_alone(void) { run_processes(2, 0, stay_on_one_host); }

static void be_another_user(void) {
  if (setuid(65534)) skip("second user", strerror(errno));
  FAILS(try_join(1000), MISMATCH, "its user");
}

static void another_user_is_turned_away(void) {
  close(take_port());
  pid_t children[2] = {start_rank(0, 2, meet)};
  EVENTUALLY(!system("ss -Hltn | grep -q ."), 60000);
  pid_t stranger = start_rank(1, 2, be_another_user);
  await_ranks(&stranger, 1, 0);
  children[1] = start_rank(1, 2, meet);
  await_ranks(children, 2, 0);
}

static atomic_int *ready;

static void shrink_with_no_network(void) {
  join(1500);
  ++*ready;
  EVENTUALLY(*ready >= (int)size, 60000);
  if (rank == 0) run("ip link set lo down"), ++*ready;
  EVENTUALLY(*ready > (int)size, 60000);
  gpurdma_group *survivors;
  FAILS(gpurdma_group_shrink(group, &survivors), PEER_LOST, "no majority");
  leave();
}

static void ranks_that_are_cut_off_form_no_group(void) {
  ready = shared_word();
  run_processes(3, 0, shrink_with_no_network);
  run("ip link set lo up");
}

static void sum_through_an_outage(void) {
  enum { ITEMS = 1 << 18 };
  static int64_t numbers[ITEMS];
  gpurdma_payload payload = {.data = numbers, .count = ITEMS, .dtype = GPURDMA_I64};
  join(60000);
  for (int round = 0; round < 3; round++) {
    if (round == 1 && rank == 0) run("ip link set lo down; (sleep 10; ip link set lo up) &");
    for (int i = 0; i < ITEMS; i++) numbers[i] = i * (rank + 1) + round;
    OK(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &payload, NULL, NULL));
    for (int i = 0; i < ITEMS; i++) CHECK(numbers[i] == 3 * i + 2 * round);
  }
  leave();
}

static void a_link_that_is_down_for_ten_seconds(void) { run_processes(2, 0, sum_through_an_outage); }

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_name_that_resolves_late),
                             CASE(a_name_that_differs_between_hosts),
                             CASE(rank_0_on_a_later_node),
                             CASE(one_host_listens_on_loopback_alone),
                             CASE(another_user_is_turned_away),
                             CASE(ranks_that_are_cut_off_form_no_group),
                             CASE(a_link_that_is_down_for_ten_seconds)};
  isolate();
  return run_cases(cases, COUNT(cases), argc, argv);
}
