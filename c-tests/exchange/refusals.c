/* Bad input, injected faults and forks. */
#include <sys/wait.h>
#include <unistd.h>

#include "kit.h"

static gpurdma_status declare(size_t struct_bytes, gpurdma_buffer second) {
  const gpurdma_buffer buffers[] = {{.offset = 8, .bytes = 16}, second};
  gpurdma_exchange *exchange;
  gpurdma_status status = gpurdma_exchange_create(context, struct_bytes, buffers, 2, NULL, &exchange);
  CHECK((status == GPURDMA_OK) == (exchange != NULL));
  OK(gpurdma_exchange_destroy(exchange));
  return status;
}
#define DECLARE(struct_bytes, ...) declare(struct_bytes, (gpurdma_buffer){__VA_ARGS__})

static void bad_declarations(void) {
  static char memory[64];
  OK(DECLARE(24, .offset = 16));
  FAILS(DECLARE(24, .offset = 8), INVALID_ARGUMENT, "buffers 0 and 1 overlap at offset 8");
  FAILS(DECLARE(24, .offset = 12), INVALID_ARGUMENT, "offset 12 is misaligned");
  FAILS(DECLARE(23, .offset = 16), INVALID_ARGUMENT, "outside the struct of 23 bytes");
  FAILS(DECLARE(24, .offset = SIZE_MAX - 7), INVALID_ARGUMENT, "outside");
  FAILS(DECLARE(0, .offset = 0), INVALID_ARGUMENT, "sizeof");
  FAILS(DECLARE(SIZE_MAX, .offset = 0), LIMIT, "limit");
  FAILS(DECLARE(24, .bytes = SIZE_MAX), LIMIT, "buffer 1");
  FAILS(DECLARE(24, .bytes = (size_t)1 << 42, .direction = GPURDMA_DIRECTION_SCRATCH), OUT_OF_MEMORY,
        "bytes");
  FAILS(DECLARE(24, .bytes = (size_t)1 << 42), OUT_OF_MEMORY, "bytes");
  FAILS(DECLARE(24, .direction = 4), INVALID_ARGUMENT, "GPURDMA_DIRECTION_*");
  FAILS(DECLARE(24, .reserved = 1), INVALID_ARGUMENT, "reserved");
  FAILS(DECLARE(24, .direction = GPURDMA_DIRECTION_SCRATCH, .host_memory = memory), INVALID_ARGUMENT,
        "scratch");
  FAILS(DECLARE(24, .bytes = 9, .host_memory = memory, .device_memory = memory + 8), INVALID_ARGUMENT,
        "overlap");

  gpurdma_exchange *exchange;
  const gpurdma_exchange_options options = {.struct_size = sizeof options, .flags = 8};
  FAILS(gpurdma_exchange_create(context, 8, NULL, 1, NULL, &exchange), INVALID_ARGUMENT, "buffers is null");
  FAILS(gpurdma_exchange_create(context, 8, NULL, SIZE_MAX, NULL, &exchange), LIMIT, "buffers");
  FAILS(gpurdma_exchange_create(context, 8, NULL, 0, &options, &exchange), INVALID_ARGUMENT, "0x8");
  OK(gpurdma_exchange_create(context, 1, NULL, 0, NULL, &exchange));
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  OK(gpurdma_exchange_destroy(exchange));
}

static void bad_arguments(void) {
  gpurdma_exchange *exchange = make_sample(100, 0);
  char memory[100];
  void *out;
  FAILS(gpurdma_exchange_resize(exchange, 4, 1), INVALID_ARGUMENT, "no buffer 4");
  FAILS(gpurdma_exchange_resize(exchange, BOTH, SIZE_MAX), LIMIT, "limit");
  FAILS(gpurdma_exchange_mark_dirty(exchange, BOTH, 100, 1), INVALID_ARGUMENT, "which has 100");
  FAILS(gpurdma_exchange_mark_dirty(exchange, BOTH, 2, SIZE_MAX), INVALID_ARGUMENT, "do not fit");
  FAILS(gpurdma_exchange_mark_dirty(exchange, OUTPUT, 0, 1), INVALID_ARGUMENT, "never moves to the device");
  FAILS(gpurdma_exchange_import(exchange, BOTH, 1, memory, 100, 0), INVALID_ARGUMENT, "do not fit");
  FAILS(gpurdma_exchange_import(exchange, BOTH, 0, NULL, 1, 0), INVALID_ARGUMENT, "source is null");
  FAILS(gpurdma_exchange_import(exchange, BOTH, 0, "x", 1, GPURDMA_IMPORT_SEND), INVALID_ARGUMENT, "all 100");
  FAILS(gpurdma_exchange_export(exchange, SCRATCH, 0, 1, memory), INVALID_ARGUMENT, "no host side");
  FAILS(gpurdma_exchange_host(exchange, NULL), INVALID_ARGUMENT, "host_struct is null");
  FAILS(gpurdma_exchange_notify(exchange, NULL, NULL), INVALID_ARGUMENT, "callback is null");
  FAILS(gpurdma_exchange_to_device(exchange, 0, -2), INVALID_ARGUMENT, "negative");
  FAILS(gpurdma_exchange_to_device_async(exchange, (void *)context, 0), INVALID_HANDLE,
        "gpurdma_stream belongs");
  FAILS(gpurdma_stream_launch_host(main_stream, NULL, NULL), INVALID_ARGUMENT, "function is null");
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  FAILS(gpurdma_exchange_lend(exchange, NULL, 0, &out, NULL), INVALID_ARGUMENT, "GPURDMA_LOAN_*");
  FAILS(gpurdma_exchange_to_host(exchange, 2, PATIENCE_MS), INVALID_ARGUMENT, "0x2");
  OK(gpurdma_exchange_destroy(exchange));
}

static void streams_must_be_of_the_exchanges_device(void) {
  gpurdma_context_options options = {.struct_size = sizeof options, .device = GPURDMA_DEVICE_CPU};
  gpurdma_context *cpu;
  gpurdma_stream *stream;
  OK(gpurdma_context_create(&options, &cpu));
  FAILS(gpurdma_stream_wrap(cpu, NULL, &stream), INVALID_ARGUMENT, "the device is the CPU");
  OK(gpurdma_stream_create(cpu, &stream));
  gpurdma_exchange *exchange = make_sample(100, 0);
  if (on_gpu)
    FAILS(gpurdma_exchange_to_device_async(exchange, stream, 0), INVALID_ARGUMENT,
          "cuda:0, but the stream to cpu");
  OK(gpurdma_exchange_destroy(exchange));
  OK(gpurdma_stream_destroy(stream));
  OK(gpurdma_context_destroy(cpu));
  options.device = on_gpu ? GPURDMA_DEVICE_CUDA : GPURDMA_DEVICE_CPU, options.device_index = 999;
  FAILS(gpurdma_context_create(&options, &cpu), UNAVAILABLE, "999");
}

static uint64_t bytes_in_use(void) {
  return pool_info(GPURDMA_POOL_DEVICE).bytes_in_use + pool_info(GPURDMA_POOL_PINNED).bytes_in_use;
}

static void a_fault_in_any_allocation_changes_nothing(void) {
  static char memory[9000];
  const gpurdma_buffer adopting = {.bytes = sizeof memory, .host_memory = memory};
  for (int call = 0; call < 3; call++) {
    bool survived = false;
    uint64_t spared = 0;
    for (; !survived; spared++) {
      gpurdma_exchange *exchange = make_sample(100, 0), *made = NULL;
      uint64_t before = bytes_in_use();
      OK(gpurdma_fault_inject(GPURDMA_FAULT_ALLOCATION | GPURDMA_FAULT_REGISTRATION, spared, NULL));
      gpurdma_status status = call == 0 ? gpurdma_exchange_create(context, 8, &adopting, 1, NULL, &made)
                              : call == 1
                                  ? gpurdma_exchange_resize(exchange, BOTH, sizeof memory)
                                  : gpurdma_exchange_adopt(exchange, BOTH, memory, NULL, sizeof memory);
      OK(gpurdma_fault_inject(0, 0, &survived));
      CHECK(status == (survived ? GPURDMA_OK : GPURDMA_ERROR_OUT_OF_MEMORY));
      CHECK(survived || (bytes_in_use() == before && all_are(host_of(exchange)->nested.both, 2, 100)));
      OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
      OK(gpurdma_exchange_destroy(exchange));
      OK(gpurdma_exchange_destroy(made));
    }
    CHECK(spared > 1 && bytes_in_use() == 0);
  }
}

static void a_forked_child_gets_errors_and_harms_nothing(void) {
  gpurdma_exchange *exchange = make_sample(1 << 20, 0);
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  pid_t child = fork();
  if (child == 0) {
    FAILS(gpurdma_exchange_wait(exchange, PATIENCE_MS), WRONG_STATE, "forked");
    FAILS(gpurdma_exchange_destroy(exchange), WRONG_STATE, "forked");
    /* At an exit, leak checkers would miss the threads that stayed with the parent. */
    _exit(execlp("true", "true", NULL));
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  resume();
  CHECK(device_all_are(main_stream, lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY)->input, 1, 1 << 20));
  OK(gpurdma_exchange_destroy(exchange));
}

int main(int argc, char **argv) {
  const test_case cases[] = {
      CASE(bad_declarations), CASE(bad_arguments), CASE(streams_must_be_of_the_exchanges_device),
      CASE(a_fault_in_any_allocation_changes_nothing), CASE(a_forked_child_gets_errors_and_harms_nothing)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
