/* What a process holds, for tests that look for leaks. */
#ifndef GPURDMA_TESTS_LEAKS_H
#define GPURDMA_TESTS_LEAKS_H

#include <dirent.h>
#include <unistd.h>

#include "check.h"

/* Such as /proc/self/fd or /proc/self/task. */
static inline long entries_in(const char *folder) {
  DIR *listing = opendir(folder);
  CHECK(listing);
  long count = 0;
  while (readdir(listing)) count++;
  closedir(listing);
  return count;
}

static inline uint64_t bytes_in_use_on(gpurdma_device_kind device) {
  gpurdma_context_options options;
  memset(&options, 0, sizeof options);
  options.struct_size = sizeof options;
  options.device = device;
  gpurdma_context *context;
  gpurdma_pool_info own, pinned;
  own.struct_size = pinned.struct_size = sizeof own;
  OK(gpurdma_context_create(&options, &context));
  OK(gpurdma_pool_query(context, GPURDMA_POOL_DEVICE, &own));
  OK(gpurdma_pool_query(context, GPURDMA_POOL_PINNED, &pinned));
  OK(gpurdma_context_destroy(context));
  return own.bytes_in_use + pinned.bytes_in_use;
}

/* Work in flight may hold memory a little longer than its handles. */
static inline void expect_empty_pools(void) {
  uint64_t bytes;
  for (int waited_ms = 0;
       (bytes = bytes_in_use_on(GPURDMA_DEVICE_AUTO) | bytes_in_use_on(GPURDMA_DEVICE_CPU));
       waited_ms += 10) {
    if (waited_ms > 10000) FAIL("about %zu bytes of the pools are still in use", (size_t)bytes);
    usleep(10000);
  }
}

#endif
