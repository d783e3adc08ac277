#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "autograd.h"

enum { GPU_BYTES = 1 << 30, CPU_BYTES = 128 << 20 };

static void copy_on_gpu(void *state) {
  const uint64_t *address = state;
  PERF_CUDA(cuMemcpyDtoDAsync_v2, (uint64_t, uint64_t, size_t, void *), *address + GPU_BYTES, *address,
            GPU_BYTES, NULL);
  PERF_CUDA(cuStreamSynchronize, (void *), NULL);
}

typedef struct {
  char *from;
  size_t bytes;
  pthread_t thread;
} share;

static void *copy_share(void *state) {
  const share *own = state;
  return memcpy(own->from + CPU_BYTES, own->from, own->bytes);
}

static void copy_on_cpu(void *memory) {
  uint32_t threads;
  TRY(gpurdma_cpu_threads(&threads));
  share shares[threads];
  for (uint32_t i = 0; i < threads; i++) {
    shares[i] = (share){.from = (char *)memory + CPU_BYTES / threads * i, .bytes = CPU_BYTES / threads};
    if (i && pthread_create(&shares[i].thread, NULL, copy_share, &shares[i]))
      cli_exit(1, "cannot start a thread");
  }
  copy_share(&shares[0]);
  for (uint32_t i = 1; i < threads; i++) pthread_join(shares[i].thread, NULL);
}

double perf_copy_rate(gpurdma_context *context) {
  if (perf_is_cuda(context)) {
    uint64_t address;
    PERF_CUDA(cuMemAlloc_v2, (uint64_t *, size_t), &address, 2ull * GPU_BYTES);
    double us = perf_time_us(copy_on_gpu, &address);
    PERF_CUDA(cuMemFree_v2, (uint64_t), address);
    return 2.0 * GPU_BYTES / us;
  }
  char *memory = malloc(2 * CPU_BYTES);
  if (!memory) cli_exit(1, "out of memory");
  double us = perf_time_us(copy_on_cpu, memset(memory, 1, 2 * CPU_BYTES));
  free(memory);
  return 2.0 * CPU_BYTES / us;
}
