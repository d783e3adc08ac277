/* Where a test has to differ under valgrind. */
#ifndef GPURDMA_TESTS_UNDER_VALGRIND_H
#define GPURDMA_TESTS_UNDER_VALGRIND_H

#include <unistd.h>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define RUNNING_ON_VALGRIND 0
#define VALGRIND_CLO_CHANGE(option) ((void)0)
#define VALGRIND_MAKE_MEM_DEFINED(address, bytes) ((void)0)
#endif

/* A fork while the library's threads run. The child lacks them, so what they hold would count as leaked. */
static inline pid_t fork_beside_threads(void) {
  pid_t child = fork();
  if (!child) VALGRIND_CLO_CHANGE("--leak-check=no");
  return child;
}

#endif
