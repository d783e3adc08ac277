/* The test harness: checks that stop at the first failure, named cases, and honest skips. */
#ifndef GPURDMA_TESTS_CHECK_H
#define GPURDMA_TESTS_CHECK_H

#include <gpurdma.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define FAIL(...) \
  (fprintf(stderr, "%s:%d: ", __FILE__, __LINE__), fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))

#define CHECK(condition) \
  ((condition) ? (void)0 : FAIL("%s is false (last error: %s)", #condition, gpurdma_last_error()))

#define OK(call) ((call) == GPURDMA_OK ? (void)0 : FAIL("%s failed: %s", #call, gpurdma_last_error()))

/* The call gives GPURDMA_ERROR_<code>, with `words` in its message. */
#define FAILS(call, code, words) \
  do { \
    gpurdma_status status_ = (call); \
    if (status_ != GPURDMA_ERROR_##code || !strstr(gpurdma_last_error(), words)) \
      FAIL("%s gave %s (%s), not " #code " with \"%s\"", #call, gpurdma_status_name(status_), \
           status_ ? gpurdma_last_error() : "", words); \
  } while (0)

#define NEAR(actual, expected, tolerance) \
  do { \
    double actual_ = (actual), expected_ = (expected); \
    if (!(fabs(actual_ - expected_) <= (tolerance))) \
      FAIL("%s is %.9g, not %.9g", #actual, actual_, expected_); \
  } while (0)

static inline double now_ms(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

/* For what another thread or process brings about in its own time. */
#define EVENTUALLY(condition, patience_ms) \
  do { \
    for (double start_ = now_ms(); !(condition); usleep(1000)) \
      if (now_ms() - start_ >= (patience_ms)) \
        FAIL("%s stays false (last error: %s)", #condition, gpurdma_last_error()); \
  } while (0)

/* Ends the program as skipped for want of `what`, or as failed if GPURDMA_REQUIRE lists that. */
static inline void skip(const char *what, const char *why) {
  const char *required = getenv("GPURDMA_REQUIRE");
  bool fails = required && strcasestr(required, what);
  printf("%s: no %s: %s\n", fails ? "required by GPURDMA_REQUIRE" : "skipped", what, why);
  exit(fails ? 1 : 77);
}

/* A context on the device that GPURDMA_DEVICE names. */
static inline gpurdma_context *context_or_skip(void) {
  gpurdma_context *context;
  gpurdma_status status = gpurdma_context_create(NULL, &context);
  if (status == GPURDMA_ERROR_UNAVAILABLE) skip("cuda", gpurdma_last_error());
  OK(status);
  return context;
}

typedef struct {
  const char *name;
  void (*run)(void);
} test_case;

#define CASE(function) \
  { #function, function }

/* Runs the cases that the arguments name, or all. Each must destroy the handles that it makes. */
static inline int run_cases(const test_case *cases, size_t count, int argc, char **argv) {
  int ran = 0;
  for (size_t i = 0; i < count; i++) {
    bool wanted = argc < 2;
    for (int arg = 1; arg < argc; arg++) wanted |= !strcmp(argv[arg], cases[i].name);
    if (!wanted) continue;
    uint64_t before, after;
    printf("%s\n", cases[i].name);
    fflush(stdout);
    OK(gpurdma_handle_count(&before));
    cases[i].run();
    OK(gpurdma_handle_count(&after));
    if (after != before) FAIL("%s left %lld handles", cases[i].name, (long long)(after - before));
    ran++;
  }
  if (!ran) FAIL("no case has that name");
  return 0;
}

#endif
