// A library that did not fit under `ulimit -v` is loaded once there is room. Loading it never aborts.
#include "squeeze.hpp"

static void nvidia_libraries() {
  on_both_kinds_of_thread([] {
    gpurdma_cuda_info info = gpurdma::sized<gpurdma_cuda_info>();
    auto has = [&](auto gpurdma_cuda_info::*field) {
      OK(gpurdma_cuda_query(&info));
      return info.*field ? GPURDMA_OK : GPURDMA_ERROR_OUT_OF_MEMORY;
    };
    with_room(8 << 20, [&] { return has(&gpurdma_cuda_info::nvrtc_version); });
    CHECK(strstr(info.nvrtc_problem, "ulimit -v") && !info.has_cublas);
    CREEP(has(&gpurdma_cuda_info::nvrtc_version));
    CREEP(has(&gpurdma_cuda_info::has_cublas));
  });
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(nvidia_libraries)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
