// Each allocation, registration, verbs call, compilation, launch and descriptor of each job fails in turn.
// The job gets an error with that cause. Then it either gives up, and nothing has leaked, or repeats the
// step, and gets the right results.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <set>

#include "jobs.hpp"
#include "leaks.h"
#include "under_valgrind.h"

using namespace gpurdma;

// Gives whether the job met a failure, which must have `cause` in its message. `relieve` ends the trouble.
static bool run(const Job &job, bool persists, const char *cause, const std::function<void()> &relieve) {
  // A thread of the library has no call to fail. It logs the cause, and the requests that needed it fail.
  static std::atomic<bool> was_logged;
  auto log = [](gpurdma_log_level, const char *message, void *wanted) {
    if (strstr(message, static_cast<char *>(wanted))) was_logged = true;
  };
  was_logged = false;
  set_log_callback(GPURDMA_LOG_WARN, log, const_cast<char *>(cause));
  bool failed = false;
  auto note = [&](const Error &error) {
    if (!strstr(error.what(), cause) && !was_logged)
      FAIL("%s failed without naming \"%s\": %s", job.name, cause, error.what());
    failed = true;
    relieve();
  };
  try {
    job.run([&](auto &work) {
      try {
        work();
      } catch (const Error &error) {
        if (!persists) throw;
        note(error);
        work();
      }
    });
  } catch (const Error &error) {
    if (persists && !was_logged) FAIL("%s could not go on: %s", job.name, error.what());
    note(error);
  }
  CHECK(handle_count() == 0);
  return failed;
}

static std::multiset<std::string> open_files() {
  std::multiset<std::string> targets;
  std::error_code gone;
  for (const auto &entry : std::filesystem::directory_iterator("/proc/self/fd"))
    targets.insert(std::filesystem::read_symlink(entry, gone));
  return targets;
}

static void expect_no_new(const std::multiset<std::string> &before) {
  // An endpoint with GPU memory closes its connections on another thread, since CUDA may make that wait.
  auto after = open_files();
  for (double end = now_ms() + 10000; after.size() > before.size() && now_ms() < end; after = open_files())
    usleep(1000);
  std::string added;
  for (const std::string &target : after)
    if (after.count(target) > before.count(target)) added += " " + target;
  if (after.size() > before.size()) FAIL("descriptors were left open, among:%s", added.c_str());
}

// Gives how many failures it has injected.
static uint64_t sweep(uint32_t site) {
  uint64_t total = 0;
  for (const Job &job : jobs) {
    for (bool persists : {false, true}) {
      uint64_t struck = 0, reported = 0;
      // What the library opens once stays open. Only compilations need a first run that is cold.
      if (site != GPURDMA_FAULT_COMPILATION) CHECK(!run(job, false, "", [] {}));
      const auto descriptors = open_files();
      for (uint64_t spared = 0;; struck++) {
        // What has been compiled is kept, so that the next compilation is the first again.
        inject_fault(site, site == GPURDMA_FAULT_COMPILATION ? struck > 0 : spared);
        // Ranks that wait for each other poll without bound, and each poll is a verbs call.
        spared += site == GPURDMA_FAULT_VERBS && spared >= 80 ? spared / 4 : 1;
        reported += run(job, persists, "injected fault", [] {});
        if (inject_fault(0)) break;
        expect_empty_pools();
      }
      if (site != GPURDMA_FAULT_COMPILATION) expect_no_new(descriptors);
      if (struck) printf("  %s: %zu injected, %zu reported\n", job.name, struck, reported);
      total += struck;
    }
  }
  return total;
}

static void compilations() { CHECK(sweep(GPURDMA_FAULT_COMPILATION) > 0); }
static void allocations() { CHECK(sweep(GPURDMA_FAULT_ALLOCATION) > 0); }
static void registrations() { CHECK(sweep(GPURDMA_FAULT_REGISTRATION) > 0); }
static void verbs_calls() { CHECK(sweep(GPURDMA_FAULT_VERBS) > 0); }
static void launches() { CHECK(sweep(GPURDMA_FAULT_LAUNCH) > 0); }

// Gives whether the job failed with `spare` descriptors left. It runs in a child, so that nothing is open
// yet.
static bool runs_out(const Job &job, bool persists, rlim_t spare) {
  fflush(stdout);
  pid_t child = fork();
  if (!child) {
    rlimit usual, tight;
    CHECK(!getrlimit(RLIMIT_NOFILE, &usual));
    tight = {256, usual.rlim_max};
    CHECK(!setrlimit(RLIMIT_NOFILE, &tight));
    while (dup(STDERR_FILENO) >= 0) continue;
    tight.rlim_cur += spare;
    CHECK(!setrlimit(RLIMIT_NOFILE, &tight));
    auto relieve = [&] { CHECK(!setrlimit(RLIMIT_NOFILE, &usual)); };
    bool failed = run(job, persists, "Too many open files", relieve);
    relieve();
    CHECK(!run(job, false, "", relieve));
    exit(failed ? 42 : 0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  if (!WIFEXITED(status) || (WEXITSTATUS(status) && WEXITSTATUS(status) != 42))
    FAIL("%s with %zu descriptors ended with wait status %#x", job.name, (size_t)spare, status);
  return WEXITSTATUS(status);
}

// Before this process makes a handle, so that its children may.
static void descriptors() {
  if (RUNNING_ON_VALGRIND) skip("rlimit", "valgrind only imitates the limit, with other errors");
  // Some runs wait it out.
  setenv("GPURDMA_TIMEOUT_MS", "5000", true);
  for (const Job &job : jobs) {
    rlim_t spare = 0;
    while (runs_out(job, false, spare) && runs_out(job, true, spare)) spare++;
    printf("  %s needs %zu\n", job.name, (size_t)spare);
    bool only_computes = !strcmp(job.name, "exchanges") || !strcmp(job.name, "gradients");
    CHECK((spare == 0) == only_computes);
  }
}

int main(int argc, char **argv) {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  const test_case cases[] = {CASE(descriptors), CASE(compilations),  CASE(allocations),
                             CASE(launches),    CASE(registrations), CASE(verbs_calls)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
