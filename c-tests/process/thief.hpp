// Stands in for the worst that a program's other threads can do: at a chosen allocation they take the whole
// heap and address space, and then whatever is freed. It replaces the process's malloc.
#ifndef GPURDMA_TESTS_PROCESS_THIEF_HPP
#define GPURDMA_TESTS_PROCESS_THIEF_HPP

#include <atomic>
#include <cerrno>
#include <climits>

#include "limit.hpp"

static std::atomic<long> allocations_left{LONG_MAX};

static bool is_all_taken() {
  long left = allocations_left--;
  if (left == 0) {
    rlimit limit;
    getrlimit(RLIMIT_AS, &limit), limit.rlim_cur = 0, setrlimit(RLIMIT_AS, &limit);
  }
  if (left <= 0) errno = ENOMEM;
  return left <= 0;
}

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes) noexcept { return is_all_taken() ? nullptr : __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) noexcept {
  return is_all_taken() ? nullptr : __libc_calloc(count, bytes);
}
void *realloc(void *block, size_t bytes) noexcept {
  return is_all_taken() ? nullptr : __libc_realloc(block, bytes);
}
int posix_memalign(void **out, size_t alignment, size_t bytes) noexcept {
  return !is_all_taken() && (*out = __libc_memalign(alignment, bytes)) ? 0 : ENOMEM;
}
}

// The first thread's stack cannot grow once the address space is gone.
[[gnu::noinline]] static void grow_stack() {
  volatile char room[1 << 20];
  room[0] = 0, (void)room[0];
}

template <class Call>
gpurdma_status robbed_after(long allocations, Call &&call) {
  grow_stack();
  rlimit usual;
  CHECK(!getrlimit(RLIMIT_AS, &usual));
  allocations_left = allocations;
  gpurdma_status status = call();
  allocations_left = LONG_MAX;
  CHECK(!setrlimit(RLIMIT_AS, &usual));
  return status;
}

#endif
