// A kernel that is past the file size limit runs, and stays out of the disk cache.
#include <sys/resource.h>

#include <filesystem>

#include "check.hpp"

using namespace gpurdma;

static void only_a_kernel_within_the_limit_is_kept() {
  OK(gpurdma_context_destroy(context_or_skip()));
  std::string folder = std::filesystem::temp_directory_path() / "gpurdma-cache-XXXXXX";
  CHECK(mkdtemp(folder.data()));
  setenv("GPURDMA_CACHE_DIR", folder.c_str(), 1);
  auto x = from_host(Context(), 1, {3});

  rlimit usual;
  CHECK(!getrlimit(RLIMIT_FSIZE, &usual));
  rlimit low = {1024, usual.rlim_max};
  CHECK(!setrlimit(RLIMIT_FSIZE, &low));
  double square = (x * x).item();
  CHECK(!setrlimit(RLIMIT_FSIZE, &usual));
  CHECK(square == 9 && std::filesystem::is_empty(folder));

  CHECK((x + x).item() == 6 && !std::filesystem::is_empty(folder));
  std::filesystem::remove_all(folder);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(only_a_kernel_within_the_limit_is_kept)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
