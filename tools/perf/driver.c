#include <dlfcn.h>

#include "perf.h"

static void *driver;

static void open_driver(void) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) cli_exit(1, "no CUDA driver: %s", dlerror());
  int device;
  void *context;
  PERF_CUDA(cuInit, (unsigned), 0);
  PERF_CUDA(cuDeviceGet, (int *, int), &device, 0);
  PERF_CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
  PERF_CUDA(cuCtxSetCurrent, (void *), context);
}

void *perf_cuda_function(const char *name) {
  if (!driver) open_driver();
  void *function = dlsym(driver, name);
  if (!function) cli_exit(1, "the CUDA driver has no %s", name);
  return function;
}

void perf_cuda_check(const char *name, int result) {
  if (!result) return;
  const char *cause = "an unknown error";
  ((int (*)(int, const char **))perf_cuda_function("cuGetErrorString"))(result, &cause);
  cli_exit(1, "%s failed with %d: %s", name, result, cause);
}
