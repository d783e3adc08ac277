// On a machine with a driver and no NVRTC, data still moves, and only kernels are refused.
#include <dlfcn.h>

#include "check.hpp"

using namespace gpurdma;

// The library's calls find this one first.
extern "C" void *dlopen(const char *name, int flags) noexcept {
  auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  return real(name && strstr(name, "nvrtc") ? "libhidden-by-the-test.so" : name, flags);
}

static void the_query_gives_the_remedy() {
  CHECK(cuda_info().nvrtc_version == 0 && strstr(cuda_info().nvrtc_problem, "LD_LIBRARY_PATH"));
}

static void exchanges_and_transfers_work() {
  struct Pair {
    int32_t *from, *to;
  };
  Context context;
  OnHost<Pair> host(context, {buffer(&Pair::from, 1), buffer(&Pair::to, 1)});
  *host->from = 7;
  auto device = std::move(host).to_device();

  Group group = Group::join();
  Request sending = group.send_async(0, 0, Output::buffer<int32_t>(device, 0, GPURDMA_SIDE_DEVICE));
  group.receive(0, 0, Output::buffer<int32_t>(device, 1, GPURDMA_SIDE_DEVICE));
  sending.destroy();
  CHECK(*std::move(device).to_host()->to == 7);
}

static void only_gpu_kernels_are_refused() {
  auto x = from_host(Context(), 1, {2});
  CHECK(x.item() == 2);
  if (x.info().device == GPURDMA_DEVICE_CPU) return CHECK((x * x).item() == 4);
  THROWS_WITH((x * x).item(), UNAVAILABLE, "libnvrtc was not found");
}

int main(int argc, char **argv) {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  const test_case cases[] = {CASE(the_query_gives_the_remedy), CASE(exchanges_and_transfers_work),
                             CASE(only_gpu_kernels_are_refused)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
