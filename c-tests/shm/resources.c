/* Descriptors, mappings and threads: few are needed, all come back, and a lack of them is an error. */
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kit.h"
#include "under_valgrind.h"

enum { FEW_DESCRIPTORS = 128, LENGTH = 1 << 20 };

static size_t count_channels(void) {
  char line[512];
  size_t count = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) count += strstr(line, "gpurdma-channel") != NULL;
  fclose(maps);
  return count;
}

static int hoard[FEW_DESCRIPTORS], hoarded;

static void leave_descriptors(int spare) {
  while ((hoard[hoarded] = open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0) hoarded++;
  while (spare--) close(hoard[--hoarded]);
}

static void return_descriptors(void) {
  while (hoarded) close(hoard[--hoarded]);
}

static bool lacks_descriptors(gpurdma_status status) {
  CHECK(!status || (status == GPURDMA_ERROR_IO && strstr(gpurdma_last_error(), "ulimit -n")));
  return status;
}

static void opening_with_no_descriptor_left_is_an_error(void) {
  gpurdma_nic_options options = {.struct_size = sizeof options, .provider = GPURDMA_PROVIDER_SHM};
  gpurdma_nic *nic = NULL;
  size_t before = count_entries("/proc/self/fd");
  int spare = 0;
  for (bool failed = true; failed; spare++) {
    leave_descriptors(spare);
    failed = lacks_descriptors(gpurdma_nic_open(&options, &nic));
    return_descriptors();
    OK(gpurdma_nic_destroy(nic));
    CHECK(count_entries("/proc/self/fd") == before);
  }
  CHECK(spare > 1);
}

/* Either the call fails and can be repeated, or the connection works once there are descriptors again. */
static void connecting_with_no_descriptor_left_loses_nothing(void) {
  for (int spare = 0; spare < 5; spare++) {
    end own = open_end(LIBRARY, LENGTH), other = open_end(LIBRARY, LENGTH);
    card theirs = card_of(&other);
    connect_to(&other, card_of(&own));
    /* Our thread frees a spare descriptor to take that channel, which the hoard must not snatch. */
    EVENTUALLY(count_channels() == 2, PATIENCE_MS);
    leave_descriptors(spare);
    bool failed = lacks_descriptors(gpurdma_qp_connect(own.qp, &theirs.address, NULL));
    usleep(20000);
    return_descriptors();
    CHECK(failed || spare > 0);
    if (failed) OK(gpurdma_qp_connect(own.qp, &theirs.address, NULL));
    OK(gpurdma_descriptor_parse(&theirs.descriptor, &own.remote));
    fill_randomly(own.bytes, LENGTH, &(uint64_t){spare});
    CHECK(!status_of(&own, GPURDMA_WR_WRITE, 0, 0, LENGTH) && !memcmp(own.bytes, other.bytes, LENGTH));
    close_end(&own), close_end(&other);
  }
}

static void connecting_past_the_file_size_limit_is_an_error_and_no_signal(void) {
  end own = open_end(MALLOC, 8), other = open_end(MALLOC, 8);
  card theirs = card_of(&other);
  struct rlimit usual;
  CHECK(!getrlimit(RLIMIT_FSIZE, &usual) && !setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, usual.rlim_max}));
  FAILS(gpurdma_qp_connect(own.qp, &theirs.address, NULL), OUT_OF_MEMORY, "ulimit -f");
  CHECK(!setrlimit(RLIMIT_FSIZE, &usual));
  connect_ends(&own, &other);
  CHECK(status_of(&own, GPURDMA_WR_WRITE, 0, 0, 8) == GPURDMA_WC_SUCCESS);
  close_end(&own), close_end(&other);
}

/* With no time-out, so that only the peer's refusal can end the request. */
static void expect_refusal(end *own, card theirs) {
  gpurdma_qp_attributes endless = {.struct_size = sizeof endless, .mask = GPURDMA_ATTR_TIMEOUT};
  OK(gpurdma_qp_connect(own->qp, &theirs.address, &endless));
  CHECK(status_of(own, GPURDMA_WR_SEND, 0, 0, 8) != GPURDMA_WC_SUCCESS);
}

static void a_peer_with_no_descriptor_left_turns_newcomers_away(void) {
  end own = open_end(LIBRARY, LENGTH), newcomer = open_end(LIBRARY, LENGTH);
  peer other = start_peer(&own, (peer_plan){.length = LENGTH, .receives = 2});
  CHECK(status_of(&own, GPURDMA_WR_SEND, 0, 0, 8) == GPURDMA_WC_SUCCESS);
  struct rlimit usual;
  CHECK(!prlimit(other.pid, RLIMIT_NOFILE, NULL, &usual));
  CHECK(!prlimit(other.pid, RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}, NULL));

  expect_refusal(&newcomer, other.card);
  end on_the_same_device = own;
  on_the_same_device.qp = new_qp(&own, GPURDMA_QP_RC, 1);
  expect_refusal(&on_the_same_device, other.card);
  OK(gpurdma_qp_destroy(on_the_same_device.qp));
  CHECK(status_of(&own, GPURDMA_WR_SEND, 0, 0, 8) == GPURDMA_WC_SUCCESS);

  CHECK(!prlimit(other.pid, RLIMIT_NOFILE, &usual, NULL));
  gpurdma_qp *latecomer = new_qp(&newcomer, GPURDMA_QP_RC, 1);
  EVENTUALLY(gpurdma_qp_connect(latecomer, &other.card.address, NULL) == GPURDMA_OK, PATIENCE_MS);
  OK(gpurdma_qp_destroy(latecomer));
  dismiss(&other, LEAVE);
  close_end(&own), close_end(&newcomer);
}

static void a_connection_works_on_with_no_descriptor_left(void) {
  end own = open_end(LIBRARY, LENGTH);
  peer other = start_peer(&own, (peer_plan){.length = LENGTH, .receives = 1});
  int fd;
  OK(gpurdma_cq_fd(own.cq, &fd));
  CHECK(status_of(&own, GPURDMA_WR_SEND, 0, 0, 8) == GPURDMA_WC_SUCCESS);
  fill_randomly(own.bytes, LENGTH, &(uint64_t){5});
  leave_descriptors(0);
  CHECK(status_of(&own, GPURDMA_WR_WRITE, 0, 0, LENGTH) == GPURDMA_WC_SUCCESS);
  return_descriptors();
  unsigned char *theirs = bytes_of(&other, LENGTH);
  CHECK(!memcmp(theirs, own.bytes, LENGTH));
  free(theirs);
  dismiss(&other, LEAVE);
  close_end(&own);
}

static void a_thousand_connections_need_few_descriptors_and_leave_nothing(void) {
  enum { PAIRS = 1000 };
  static gpurdma_qp *pairs[PAIRS][2];
  close_end((end[]){open_end(LIBRARY, 8)});
  size_t descriptors = count_entries("/proc/self/fd");
  end own = open_end(LIBRARY, 8 * PAIRS), other = open_end(MALLOC, 8 * PAIRS);
  fill_randomly(own.bytes, own.length, &(uint64_t){6});
  for (size_t i = 0; i < PAIRS; i++) {
    connect_pairs(pairs[i][0] = new_qp(&own, GPURDMA_QP_RC, 1),
                  pairs[i][1] = new_qp(&other, GPURDMA_QP_RC, 1));
    OK(gpurdma_qp_receive(pairs[i][1], i, other.region, 8 * i, 8));
    OK(gpurdma_qp_send(pairs[i][0], i, own.region, 8 * i, 8));
    /* Channels whose peer is behind hold a descriptor each. */
    if (i % 50 == 49)
      for (int done = 0; done < 50; done++)
        CHECK(!next_completion(&own).status && !next_completion(&other).status);
  }
  CHECK(!memcmp(own.bytes, other.bytes, own.length));
  /* By now polls pass over most of them, and must still find their next messages. */
  for (size_t i = 0; i < PAIRS; i += 7) {
    OK(gpurdma_qp_receive(pairs[i][0], i, own.region, 0, 8));
    OK(gpurdma_qp_send(pairs[i][1], i, other.region, 0, 8));
    CHECK(next_completion(&own).id == i && next_completion(&other).id == i);
  }
  for (size_t i = 0; i < 2 * PAIRS; i++) OK(gpurdma_qp_destroy(pairs[i / 2][i % 2]));
  close_end(&own), close_end(&other);
  CHECK(count_entries("/proc/self/fd") == descriptors && count_channels() == 0);
}

static void datagram_senders_that_have_gone_are_forgotten(void) {
  end own = open_end(LIBRARY, 64), other = open_end(LIBRARY, 64);
  gpurdma_qp *receiver = new_qp(&other, GPURDMA_QP_UD, 1);
  gpurdma_address address;
  OK(gpurdma_qp_connect(receiver, NULL, NULL));
  OK(gpurdma_qp_export(receiver, &address));
  for (int i = 0; i < 100; i++) {
    gpurdma_qp *sender = new_qp(&own, GPURDMA_QP_UD, 1);
    OK(gpurdma_qp_connect(sender, &address, NULL));
    OK(gpurdma_qp_receive(receiver, 0, other.region, 0, 64));
    OK(gpurdma_qp_send(sender, 0, own.region, 0, 8));
    CHECK(!next_completion(&own).status);
    OK(gpurdma_qp_destroy(sender));
    CHECK(next_completion(&other).length == 8 + GPURDMA_GRH_BYTES);
  }
  /* The device's thread lets go of them in its own time. */
  EVENTUALLY(count_channels() < 4, PATIENCE_MS);
  OK(gpurdma_qp_destroy(receiver));
  close_end(&own), close_end(&other);
}

static long context_switches(void) {
  struct rusage usage;
  CHECK(!getrusage(RUSAGE_SELF, &usage));
  return usage.ru_nvcsw;
}

static void an_idle_connection_wakes_no_thread(void) {
  end own = open_end(MALLOC, LENGTH), other = open_end(MALLOC, LENGTH);
  connect_ends(&own, &other);
  CHECK(status_of(&own, GPURDMA_WR_WRITE, 0, 0, LENGTH) == GPURDMA_WC_SUCCESS);
  long fewest = 1000;
  for (int attempt = 0; attempt < 50 && fewest > 3; attempt++) {
    long before = context_switches();
    usleep(100000);
    fewest = context_switches() - before;
  }
  CHECK(fewest <= 3);
  close_end(&own), close_end(&other);
}

int main(int argc, char **argv) {
  static const test_case cases[] = {CASE(opening_with_no_descriptor_left_is_an_error),
                                    CASE(connecting_with_no_descriptor_left_loses_nothing),
                                    CASE(connecting_past_the_file_size_limit_is_an_error_and_no_signal),
                                    CASE(a_peer_with_no_descriptor_left_turns_newcomers_away),
                                    CASE(a_connection_works_on_with_no_descriptor_left),
                                    CASE(a_thousand_connections_need_few_descriptors_and_leave_nothing),
                                    CASE(datagram_senders_that_have_gone_are_forgotten),
                                    CASE(an_idle_connection_wakes_no_thread)};
  if (RUNNING_ON_VALGRIND) skip("rlimit", "valgrind only imitates the limit, and drops what exceeds it");
  struct rlimit limit;
  CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
  limit.rlim_cur = FEW_DESCRIPTORS;
  CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
  return run_suite(cases, COUNT(cases), argc, argv);
}
