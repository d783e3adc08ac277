/* Peers that die, leave, fork or look away. */
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kit.h"
#include "under_valgrind.h"

enum { LENGTH = 2 << 20 };

static void kill_peer(const peer *other) {
  CHECK(!kill(other->pid, SIGKILL) && waitpid(other->pid, NULL, 0) == other->pid);
}

static void a_killed_peer_fails_all_that_is_posted(void) {
  end own = open_end(LIBRARY, LENGTH);
  peer other = start_peer(&own, (peer_plan){.kind = MALLOC, .length = LENGTH});
  OK(gpurdma_qp_receive(own.qp, 0, own.region, 0, 8));
  post(&own, GPURDMA_WR_SEND, 0, 0, LENGTH);
  post(&own, GPURDMA_WR_WRITE, 0, 0, 8);
  kill_peer(&other);
  gpurdma_completion first = next_completion(&own);
  CHECK(first.opcode == GPURDMA_WC_SEND && first.status == GPURDMA_WC_RETRY_EXCEEDED);
  FAILS(gpurdma_completion_check(&first), PEER_LOST, "died");
  for (int i = 0; i < 2; i++) CHECK(next_completion(&own).status == GPURDMA_WC_FLUSHED);
  CHECK(state_of(&own) == GPURDMA_QP_ERR);
  close(other.socket);
  close_end(&own);
}

/* The peer's child outlives it, and must not keep the connection looking alive. */
static void a_receiver_learns_of_the_death_of_a_peer_that_has_forked(void) {
  end own = open_end(LIBRARY, 8);
  peer other = start_peer(&own, (peer_plan){.length = 8});
  gpurdma_nic_event event = {.struct_size = sizeof event};
  tell(&other, FORK);
  CHECK(status_of(&own, GPURDMA_WR_WRITE, 0, 0, 8) == GPURDMA_WC_SUCCESS);
  OK(gpurdma_qp_receive(own.qp, 0, own.region, 0, 8));
  kill_peer(&other);
  CHECK(next_completion(&own).status == GPURDMA_WC_FLUSHED);
  OK(gpurdma_nic_next_event(own.nic, PATIENCE_MS, &event));
  CHECK(event.kind == GPURDMA_EVENT_QP_FATAL);
  close(other.socket);
  close_end(&own);
}

static void a_kill_at_any_moment_ends_a_stream_and_leaves_nothing(void) {
  uint64_t seed = 3;
  size_t descriptors = 0;
  for (int round = 0; round < 20; round++) {
    end own = open_end(LIBRARY, LENGTH);
    peer other = start_peer(&own, (peer_plan){.kind = round % 2 ? MALLOC : LIBRARY, .length = LENGTH});
    uint32_t opcode = round / 2 % 2 ? GPURDMA_WR_READ : GPURDMA_WR_WRITE, status;
    char command[80];
    snprintf(command, sizeof command, "grep -q /dev/shm /proc/%d/maps /proc/%d/maps", getpid(), other.pid);
    CHECK(round > 1 || WEXITSTATUS(system(command)) == 1);
    for (int i = next_random(&seed) % 4; i > 0; i--) CHECK(!status_of(&own, opcode, 0, 0, LENGTH));
    post(&own, opcode, 0, 0, LENGTH);
    usleep(next_random(&seed) % 300);
    kill_peer(&other);
    while (!(status = next_completion(&own).status)) post(&own, opcode, 0, 0, LENGTH);
    CHECK(status == GPURDMA_WC_RETRY_EXCEEDED || status == GPURDMA_WC_FLUSHED);
    close(other.socket);
    close_end(&own);
    if (!round) descriptors = count_entries("/proc/self/fd");
  }
  CHECK(count_entries("/proc/self/fd") == descriptors);
}

static void the_last_message_of_a_peer_that_exits_arrives(void) {
  for (int round = 0; round < 10; round++) {
    end own = open_end(MALLOC, 8);
    peer other = start_peer(&own, (peer_plan){.length = 8});
    for (int i = 0; i < 2; i++) OK(gpurdma_qp_receive(own.qp, i, own.region, 0, 8));
    dismiss(&other, SEND_AND_EXIT);
    CHECK(next_completion(&own).status == GPURDMA_WC_SUCCESS);
    CHECK(next_completion(&own).status == GPURDMA_WC_FLUSHED);
    close_end(&own);
  }
}

static void a_peer_that_leaves_in_order_fails_only_later_requests(void) {
  end own = open_end(LIBRARY, 8);
  peer other = start_peer(&own, (peer_plan){.length = 8});
  gpurdma_completion completion;
  size_t count;
  CHECK(status_of(&own, GPURDMA_WR_WRITE, 0, 0, 8) == GPURDMA_WC_SUCCESS);
  OK(gpurdma_qp_receive(own.qp, 0, own.region, 0, 8));
  dismiss(&other, LEAVE);
  FAILS(gpurdma_cq_wait(own.cq, 100, 1, &completion, &count), TIMEOUT, "completion");
  CHECK(status_of(&own, GPURDMA_WR_WRITE, 0, 0, 8) == GPURDMA_WC_RETRY_EXCEEDED);
  close_end(&own);

  own = open_end(LIBRARY, 8);
  FAILS(gpurdma_qp_connect(own.qp, &other.card.address, NULL), NETWORK, "from GID index 0 to fd67:7201:");
  CHECK(state_of(&own) == GPURDMA_QP_RESET);
  close_end(&own);
}

static void reset(const end *own) {
  gpurdma_qp_attributes attributes = {
      .struct_size = sizeof attributes, .mask = GPURDMA_ATTR_STATE, .state = GPURDMA_QP_RESET};
  OK(gpurdma_qp_modify(own->qp, &attributes, NULL, NULL));
}

static void the_ends_can_be_reconnected_one_after_the_other(void) {
  end own = open_end(LIBRARY, 8), other = open_end(LIBRARY, 8);
  for (int round = 0; round < 3; round++) {
    reset(&own);
    connect_to(&own, card_of(&other));
    usleep(20000);
    reset(&other);
    connect_to(&other, card_of(&own));
    OK(gpurdma_qp_receive(other.qp, 0, other.region, 0, 8));
    CHECK(!status_of(&own, GPURDMA_WR_SEND, 0, 0, 8) && !next_completion(&other).status);
  }
  close_end(&own), close_end(&other);
}

static void a_fork_leaves_the_parent_connected(void) {
  end own = open_end(LIBRARY, 8);
  peer other = start_peer(&own, (peer_plan){.kind = MALLOC, .length = 8});
  int status;
  pid_t child = fork_beside_threads();
  if (!child) _exit(gpurdma_qp_send(own.qp, 0, own.region, 0, 8) != GPURDMA_ERROR_WRONG_STATE);
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  for (uint64_t i = 0; i < 3; i++)
    CHECK(!status_of(&own, GPURDMA_WR_FETCH_ADD, 0, 0, 8) && !memcmp(own.bytes, &i, 8));
  dismiss(&other, LEAVE);
  close_end(&own);
}

/* The pauses catch the service threads asleep, about to sleep, and trusting the program to poll. */
static void a_long_message_travels_while_neither_side_polls(void) {
  end own = open_end(MALLOC, LENGTH), other = open_end(MALLOC, LENGTH);
  uint64_t seed = 4;
  struct pollfd watched = {.events = POLLIN};
  connect_ends(&own, &other);
  OK(gpurdma_cq_fd(other.cq, &watched.fd));
  for (int round = 0; round < 40; round++) {
    size_t length = round % 2 ? LENGTH : 8;
    fill_randomly(own.bytes, length, &seed);
    OK(gpurdma_qp_receive(other.qp, 0, other.region, 0, LENGTH));
    OK(gpurdma_cq_arm(other.cq, 0));
    usleep(next_random(&seed) % 6000);
    post(&own, GPURDMA_WR_SEND, 0, 0, length);
    CHECK(poll(&watched, 1, PATIENCE_MS) == 1 && !memcmp(own.bytes, other.bytes, length));
    CHECK(next_completion(&other).length == length && !next_completion(&own).status);
  }
  close_end(&own), close_end(&other);
}

int main(int argc, char **argv) {
  static const test_case cases[] = {CASE(a_killed_peer_fails_all_that_is_posted),
                                    CASE(a_receiver_learns_of_the_death_of_a_peer_that_has_forked),
                                    CASE(a_kill_at_any_moment_ends_a_stream_and_leaves_nothing),
                                    CASE(the_last_message_of_a_peer_that_exits_arrives),
                                    CASE(a_peer_that_leaves_in_order_fails_only_later_requests),
                                    CASE(the_ends_can_be_reconnected_one_after_the_other),
                                    CASE(a_fork_leaves_the_parent_connected),
                                    CASE(a_long_message_travels_while_neither_side_polls)};
  return run_suite(cases, COUNT(cases), argc, argv);
}
