/* usage: test-sequences [SEEDS [CALLS]]
 * Threads make random calls on shared handles, which any of them may destroy at any time. A call may
 * fail, but never with INTERNAL or TIMEOUT, and in the end nothing is left. */
#include <pthread.h>
#include <stdatomic.h>

#include "races.h"
#include "sequences.h"

/* The threads write the same elements in no order, which leaves only their values open. */
/* clang-format off */
EXPECT_RACES(SHM_DEVICE_ACCESS RACE_IN("kernel::cpu::op::entry") RACE_IN("queue::PlainJob>::run")
             RACE_IN("tensor::transfer::upload::{closure") RACE_IN("exchange::bulk::copy::<*{closure")
             RACE_IN("group::buffer::BlockingCopier>::copy"))
/* clang-format on */

enum { THREADS = 8, MOST_ACTIONS = 128 };

_Atomic(void *) slots[KINDS][SLOTS];
_Thread_local uint64_t random_state;

static const action *actions[MOST_ACTIONS];
static atomic_long successes[MOST_ACTIONS];
static size_t action_count;
static long calls_per_thread = 3000;

static gpurdma_status destroy(kind of, void *handle) {
  switch (of) {
#define DESTROY(NAME, name) \
  case NAME: \
    return gpurdma_##name##_destroy(handle);
    EACH_KIND(DESTROY)
    default:
      abort();
  }
}

gpurdma_status put(kind of, gpurdma_status status, void *const *made) {
  if (status == GPURDMA_OK) OK(destroy(of, atomic_exchange(some_slot(of), *made)));
  return status;
}

static gpurdma_status destroy_any(void) {
  kind of = below(KINDS);
  OK(destroy(of, atomic_exchange(some_slot(of), NULL)));
  return GPURDMA_OK;
}

static void *make_calls(void *seed) {
  random_state = (uintptr_t)seed;
  for (long call = 0; call < calls_per_thread; call++) {
    size_t chosen = below(action_count);
    gpurdma_status status = actions[chosen]->run();
    if (status == GPURDMA_ERROR_INTERNAL || status == GPURDMA_ERROR_TIMEOUT || status == GPURDMA_ERROR_DEVICE)
      FAIL("seed %zu, %s: %s", (size_t)seed / THREADS, actions[chosen]->name, gpurdma_last_error());
    successes[chosen] += status == GPURDMA_OK;
  }
  return NULL;
}

static void run_seed(uintptr_t seed) {
  pthread_t threads[THREADS];
  for (size_t i = 0; i < THREADS; i++)
    CHECK(!pthread_create(&threads[i], NULL, make_calls, (void *)(seed * THREADS + i)));
  for (size_t i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));

  random_state = seed;
  for (size_t first = below(KINDS), i = 0; i < KINDS * SLOTS; i++) {
    kind of = (first + i) % KINDS;
    OK(destroy(of, atomic_exchange(&slots[of][i / KINDS], NULL)));
  }
  uint64_t handles;
  /* An exchange's callback may still be in a call on it. */
  for (int waited_ms = 0; OK(gpurdma_handle_count(&handles)), handles; waited_ms += 10) {
    if (waited_ms > 10000) FAIL("seed %zu left %zu handles", (size_t)seed, (size_t)handles);
    usleep(10000);
  }
  expect_empty_pools();
}

int main(int argc, char **argv) {
  long seeds = argc > 1 ? atol(argv[1]) : 10;
  if (argc > 2) calls_per_thread = atol(argv[2]);
  OK(gpurdma_context_destroy(context_or_skip()));

  const action *lists[] = {(const action[]){ACTION(destroy_any), {0}}, memory_actions, tensor_actions,
                           network_actions};
  for (size_t list = 0; list < COUNT(lists); list++)
    for (const action *next = lists[list]; next->name; next++) actions[action_count++] = next;

  for (long seed = 0; seed < seeds; seed++) run_seed(seed);
  for (size_t i = 0; i < action_count; i++) {
    printf("%s succeeded %ld times\n", actions[i]->name, (long)successes[i]);
    CHECK(successes[i] > 0);
  }
}
