/* Moves take nothing from the pools, and the library calls no allocator during them. */
#include <dlfcn.h>

#include "kit.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static _Thread_local bool counting;
static int allocations;

/* The CUDA driver's own allocations are not ours to avoid. */
static void count(void *caller) {
  Dl_info where;
  if (counting && dladdr(caller, &where) && strstr(where.dli_fname, "libgpurdma")) allocations++;
}

void *malloc(size_t bytes) { return count(__builtin_return_address(0)), __libc_malloc(bytes); }
void *calloc(size_t n, size_t bytes) { return count(__builtin_return_address(0)), __libc_calloc(n, bytes); }
void *realloc(void *old, size_t bytes) {
  return count(__builtin_return_address(0)), __libc_realloc(old, bytes);
}

static void round_trips(gpurdma_exchange *exchange) {
  OK(gpurdma_exchange_mark_dirty(exchange, BOTH, 8, 8));
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  lend(exchange, other_stream, GPURDMA_LOAN_MUTABLE);
  OK(gpurdma_exchange_to_host_async(exchange, NULL, GPURDMA_MOVE_FIELDS));
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
}

static void moves_allocate_nothing(void) {
  counting = true;
  gpurdma_exchange *exchange = make_sample(100000, 0);
  if (!allocations) skip("malloc", "another tool has replaced the allocator");
  OK(gpurdma_exchange_resize(exchange, OUTPUT, 200000));
  uint64_t blocks = pool_info(GPURDMA_POOL_DEVICE).allocations + pool_info(GPURDMA_POOL_PINNED).allocations;
  /* Queues grow to their depth at first, and an idle CPU stream has to start its thread again. */
  for (int attempt = 0; attempt < 10 && allocations; attempt++) {
    allocations = 0;
    for (int i = 0; i < 50; i++) round_trips(exchange);
  }
  counting = false;
  CHECK(allocations == 0);
  CHECK(pool_info(GPURDMA_POOL_DEVICE).allocations + pool_info(GPURDMA_POOL_PINNED).allocations == blocks);
  OK(gpurdma_exchange_destroy(exchange));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(moves_allocate_nothing)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
