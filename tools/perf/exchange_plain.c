#include "exchange_plain.h"

#include <stdlib.h>
#include <string.h>

#include "perf.h"

static bool cuda;
static void *streams[2];

void plain_start(bool on_gpu) {
  enum { NON_BLOCKING = 1 };
  cuda = on_gpu;
  for (size_t i = 0; cuda && i < COUNT(streams); i++)
    PERF_CUDA(cuStreamCreate, (void **, unsigned), &streams[i], NON_BLOCKING);
}

/* Its pages are present, as pinned ones are. */
static char *allocate_on_cpu(size_t bytes) {
  char *memory = malloc(bytes);
  if (!memory) cli_exit(1, "cannot allocate %zu bytes", bytes);
  for (size_t i = 0; i < bytes; i += 4096) ((volatile char *)memory)[i] = 0;
  return memory;
}

char *plain_allocate_pinned(size_t bytes) {
  if (!cuda) return allocate_on_cpu(bytes);
  char *memory;
  PERF_CUDA(cuMemAllocHost_v2, (char **, size_t), &memory, bytes);
  return memory;
}

void plain_free_pinned(char *memory) {
  if (cuda)
    PERF_CUDA(cuMemFreeHost, (char *), memory);
  else
    free(memory);
}

char *plain_allocate_device(size_t bytes) {
  if (!cuda) return allocate_on_cpu(bytes);
  char *memory;
  PERF_CUDA(cuMemAlloc_v2, (char **, size_t), &memory, bytes);
  return memory;
}

void plain_free_device(char *memory) {
  if (cuda)
    PERF_CUDA(cuMemFree_v2, (char *), memory);
  else
    free(memory);
}

void plain_upload(int stream, char *device, const char *host, size_t bytes) {
  if (cuda)
    PERF_CUDA(cuMemcpyHtoDAsync_v2, (char *, const char *, size_t, void *), device, host, bytes,
              streams[stream]);
  else
    memcpy(device, host, bytes);
}

void plain_download(int stream, char *host, const char *device, size_t bytes) {
  if (cuda)
    PERF_CUDA(cuMemcpyDtoHAsync_v2, (char *, const char *, size_t, void *), host, device, bytes,
              streams[stream]);
  else
    memcpy(host, device, bytes);
}

void plain_synchronize(int stream) {
  if (cuda) PERF_CUDA(cuStreamSynchronize, (void *), streams[stream]);
}
