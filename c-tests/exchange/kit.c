#include "kit.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <time.h>

gpurdma_context *context;
gpurdma_stream *main_stream, *other_stream;
bool on_gpu;

static void *driver, *cuda_context;
static sem_t stalled;

#define DRIVER(name, parameters, ...) CHECK(((int(*) parameters)dlsym(driver, #name))(__VA_ARGS__) == 0)

/* No CUDA context stays current, so the library has to bring its own. */
#define IN_CONTEXT(...) \
  do { \
    DRIVER(cuCtxPushCurrent_v2, (void *), cuda_context); \
    DRIVER(__VA_ARGS__); \
    DRIVER(cuCtxPopCurrent_v2, (void **), &cuda_context); \
  } while (0)

int kit_main(const test_case *cases, size_t count, int argc, char **argv) {
  context = context_or_skip();
  gpurdma_context_info info = {.struct_size = sizeof info};
  OK(gpurdma_context_query(context, &info));
  if ((on_gpu = info.device == GPURDMA_DEVICE_CUDA)) {
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    DRIVER(cuDevicePrimaryCtxRetain, (void **, int), &cuda_context, 0);
  }
  OK(gpurdma_context_stream(context, &main_stream));
  OK(gpurdma_stream_create(context, &other_stream));
  sem_init(&stalled, 0, 0);
  run_cases(cases, count, argc, argv);
  if (on_gpu) {
    void *current;
    DRIVER(cuCtxGetCurrent, (void **), &current);
    CHECK(current == NULL);
  }
  OK(gpurdma_stream_synchronize(main_stream, PATIENCE_MS));
  OK(gpurdma_stream_synchronize(other_stream, PATIENCE_MS));
  OK(gpurdma_context_destroy(context));
  OK(gpurdma_stream_destroy(main_stream));
  OK(gpurdma_stream_destroy(other_stream));
  return 0;
}

gpurdma_exchange *make_sample(size_t bytes, uint32_t flags) {
  const gpurdma_buffer buffers[] = {
      {.offset = offsetof(sample, input), .bytes = bytes, .direction = GPURDMA_DIRECTION_TO_DEVICE},
      {.offset = offsetof(sample, nested.both), .bytes = bytes},
      {.offset = offsetof(sample, output), .bytes = bytes, .direction = GPURDMA_DIRECTION_TO_HOST},
      {.offset = offsetof(sample, scratch), .bytes = bytes, .direction = GPURDMA_DIRECTION_SCRATCH}};
  const gpurdma_exchange_options options = {.struct_size = sizeof options, .flags = flags};
  gpurdma_exchange *exchange;
  OK(gpurdma_exchange_create(context, sizeof(sample), buffers, COUNT(buffers), &options, &exchange));
  if (bytes) {
    memset(host_of(exchange)->input, 1, bytes);
    memset(host_of(exchange)->nested.both, 2, bytes);
  }
  return exchange;
}

sample *host_of(gpurdma_exchange *exchange) {
  void *host;
  OK(gpurdma_exchange_host(exchange, &host));
  return host;
}

const sample *lend(gpurdma_exchange *exchange, gpurdma_stream *stream, gpurdma_loan_kind kind) {
  void *device;
  const void *image;
  OK(gpurdma_exchange_lend(exchange, stream, kind, &device, &image));
  return image;
}

gpurdma_exchange_state state_of(gpurdma_exchange *exchange) {
  gpurdma_exchange_info info = {.struct_size = sizeof info};
  OK(gpurdma_exchange_query(exchange, &info));
  return info.state;
}

gpurdma_counters counters(void) {
  gpurdma_counters counted = {.struct_size = sizeof counted};
  OK(gpurdma_context_counters(context, &counted));
  return counted;
}

gpurdma_pool_info pool_info(gpurdma_pool pool) {
  gpurdma_pool_info info = {.struct_size = sizeof info};
  OK(gpurdma_pool_query(context, pool, &info));
  return info;
}

bool all_are(const void *memory, int byte, size_t bytes) {
  const unsigned char *first = memory;
  return !bytes || (*first == byte && !memcmp(first, first + 1, bytes - 1));
}

static void *native(gpurdma_stream *stream) {
  void *cuda_stream;
  OK(gpurdma_stream_native(stream, &cuda_stream));
  return cuda_stream;
}

typedef struct {
  void *to;
  const void *from; /* null for a fill */
  int byte;
  size_t bytes;
} cpu_kernel;

static void run_cpu_kernel(void *data) {
  cpu_kernel *kernel = data;
  if (kernel->from)
    memcpy(kernel->to, kernel->from, kernel->bytes);
  else
    memset(kernel->to, kernel->byte, kernel->bytes);
  free(kernel);
}

static void launch_on_cpu(gpurdma_stream *stream, cpu_kernel kernel) {
  cpu_kernel *copy = malloc(sizeof *copy);
  *copy = kernel;
  OK(gpurdma_stream_launch_host(stream, run_cpu_kernel, copy));
}

void device_fill(gpurdma_stream *stream, void *to, int byte, size_t bytes) {
  if (on_gpu)
    IN_CONTEXT(cuMemsetD8Async, (void *, unsigned char, size_t, void *), to, byte, bytes, native(stream));
  else
    launch_on_cpu(stream, (cpu_kernel){.to = to, .byte = byte, .bytes = bytes});
}

void device_copy(gpurdma_stream *stream, void *to, const void *from, size_t bytes) {
  if (on_gpu)
    IN_CONTEXT(cuMemcpyAsync, (void *, const void *, size_t, void *), to, from, bytes, native(stream));
  else
    launch_on_cpu(stream, (cpu_kernel){.to = to, .from = from, .bytes = bytes});
}

void device_read(gpurdma_stream *stream, void *host, const void *from, size_t bytes) {
  device_copy(stream, host, from, bytes);
  OK(gpurdma_stream_synchronize(stream, PATIENCE_MS));
}

bool device_all_are(gpurdma_stream *stream, const void *memory, int byte, size_t bytes) {
  void *host = malloc(bytes);
  device_read(stream, host, memory, bytes);
  bool same = all_are(host, byte, bytes);
  free(host);
  return same;
}

void *device_allocate(size_t bytes) {
  if (!on_gpu) return malloc(bytes);
  void *memory;
  IN_CONTEXT(cuMemAlloc_v2, (void **, size_t), &memory, bytes);
  return memory;
}

void device_free(void *memory) {
  if (on_gpu)
    IN_CONTEXT(cuMemFree_v2, (void *), memory);
  else
    free(memory);
}

static void wait_for_resume(void *unused) {
  (void)unused;
  struct timespec end;
  clock_gettime(CLOCK_REALTIME, &end);
  end.tv_sec += PATIENCE_MS / 1000;
  if (sem_timedwait(&stalled, &end) == 0) return;
  fputs("a call blocked on the stalled stream\n", stderr);
  _Exit(1);
}

void stall(gpurdma_stream *stream) { OK(gpurdma_stream_launch_host(stream, wait_for_resume, NULL)); }

void resume(void) { sem_post(&stalled); }
