// Small jobs that use each part of the library and check their results, for tests that make them fail.
#ifndef GPURDMA_TESTS_JOBS_HPP
#define GPURDMA_TESTS_JOBS_HPP

#include <functional>

#include "check.hpp"

// Runs one step of a job. It may run it again after a failure, so a failed step must have changed nothing.
using Step = std::function<void(const std::function<void()> &)>;

struct Job {
  const char *name;
  void (*run)(const Step &step);
};

extern const std::vector<Job> jobs;

#endif
