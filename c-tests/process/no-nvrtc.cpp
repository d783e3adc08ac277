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

  gpurdma_group *group;
  gpurdma_request *sending;
  gpurdma_payload from{}, to;
  from.exchange = device.get(), from.side = GPURDMA_SIDE_DEVICE, from.dtype = GPURDMA_I32;
  to = from, to.buffer = 1;
  OK(gpurdma_group_join(nullptr, &group));
  OK(gpurdma_group_send(group, 0, 0, &from, &sending));
  OK(gpurdma_group_receive(group, 0, 0, &to, nullptr));
  OK(gpurdma_request_destroy(sending));
  OK(gpurdma_group_destroy(group));
  CHECK(*std::move(device).to_host()->to == 7);
}

static void only_gpu_kernels_are_refused() {
  auto x = from_host(Context(), 1, {2});
  CHECK(x.item() == 2);
  if (x.info().device == GPURDMA_DEVICE_CPU) return CHECK((x * x).item() == 4);
  THROWS_WITH((x * x).item(), UNAVAILABLE, "NVRTC");
}

int main(int argc, char **argv) {
  setenv("GPURDMA_CACHE_DIR", "off", 1);
  const test_case cases[] = {CASE(the_query_gives_the_remedy), CASE(exchanges_and_transfers_work),
                             CASE(only_gpu_kernels_are_refused)};
  return run_cases(cases, COUNT(cases), argc, argv);
}
