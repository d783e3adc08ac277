/* Many threads on one queue pair, one completion queue and one counter. */
#include <pthread.h>
#include <stdatomic.h>

#include "kit.h"

enum { THREADS = 8, EACH = 100, TOTAL = THREADS * EACH };

static end own, other;
static atomic_int completions, receives;
static atomic_char seen[TOTAL];

static void run_threads(void *(*work)(void *)) {
  pthread_t threads[THREADS];
  for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void take_completions(const end *from, atomic_int *taken) {
  gpurdma_completion done[4];
  size_t count;
  gpurdma_status status = gpurdma_cq_wait(from->cq, 1, COUNT(done), done, &count);
  CHECK(!status || status == GPURDMA_ERROR_TIMEOUT);
  for (size_t i = 0; !status && i < count; i++, ++*taken) OK(gpurdma_completion_check(&done[i]));
}

static void check_each_number_came_once(const unsigned char *bytes) {
  memset(seen, 0, sizeof seen);
  for (uint64_t i = 0, number; i < TOTAL; i++) {
    memcpy(&number, bytes + 8 * i, 8);
    CHECK(number < TOTAL && !seen[number]++);
  }
}

static void *send_and_receive(void *index) {
  for (uint64_t i = (intptr_t)index * EACH, last = i + EACH; i < last; i++) {
    gpurdma_region *passing;
    memcpy(own.bytes + 8 * i, &i, 8);
    OK(gpurdma_qp_send(own.qp, i, own.region, 8 * i, 8));
    OK(gpurdma_qp_receive(other.qp, i, other.region, 8 * i, 8));
    OK(gpurdma_region_register(other.domain, NULL, &i, 8, GPURDMA_ACCESS_ALL, &passing));
    if (i % 4 == 0) take_completions(&other, &receives);
    OK(gpurdma_region_destroy(passing));
  }
  while (receives < TOTAL) take_completions(&other, &receives);
  while (completions < TOTAL) take_completions(&own, &completions);
  return NULL;
}

static void each_message_arrives_once(void) {
  own = open_end(LIBRARY, 8 * TOTAL), other = open_end(MALLOC, 8 * TOTAL);
  connect_ends(&own, &other);
  run_threads(send_and_receive);
  CHECK(receives == TOTAL && completions == TOTAL);
  check_each_number_came_once(other.bytes);
  close_end(&own), close_end(&other);
}

static gpurdma_remote_region counter_by_another_key;

/* Odd threads name the counter as the caller's memory, so the target serves them while the others go direct.
 */
static void *count_up(void *index) {
  end mine = own;
  gpurdma_qp *theirs = new_qp(&other, GPURDMA_QP_RC, 1);
  OK(gpurdma_cq_create(own.nic, NULL, &mine.cq));
  connect_pairs(mine.qp = new_qp(&mine, GPURDMA_QP_RC, 1), theirs);
  if ((intptr_t)index % 2) mine.remote = counter_by_another_key;
  for (size_t i = 0; i < EACH; i++)
    CHECK(!status_of(&mine, GPURDMA_WR_FETCH_ADD, 8 * ((intptr_t)index * EACH + i), 0, 8));
  OK(gpurdma_qp_destroy(mine.qp));
  OK(gpurdma_qp_destroy(theirs));
  OK(gpurdma_cq_destroy(mine.cq));
  return NULL;
}

static void direct_and_served_atomics_share_a_counter(void) {
  gpurdma_region *again;
  gpurdma_descriptor descriptor;
  own = open_end(MALLOC, 8 * TOTAL), other = open_end(LIBRARY, 8);
  connect_ends(&own, &other);
  OK(gpurdma_region_register(other.domain, NULL, other.bytes, 8, GPURDMA_ACCESS_ALL, &again));
  OK(gpurdma_region_export(again, &descriptor));
  OK(gpurdma_descriptor_parse(&descriptor, &counter_by_another_key));
  run_threads(count_up);
  check_each_number_came_once(own.bytes);
  OK(gpurdma_region_destroy(again));
  close_end(&own), close_end(&other);
}

int main(int argc, char **argv) {
  static const test_case cases[] = {CASE(each_message_arrives_once),
                                    CASE(direct_and_served_atomics_share_a_counter)};
  return run_suite(cases, COUNT(cases), argc, argv);
}
