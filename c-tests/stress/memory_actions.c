/* Random calls on contexts, streams, pools and exchanges. */
#include "sequences.h"
#include "under_valgrind.h"

static size_t some_bytes(void) { return (size_t[]){0, 64, 64, 64, 4096, 1 << 18}[below(6)]; }

static gpurdma_status create_context(void) {
  gpurdma_context_options options = {.struct_size = sizeof options,
                                     .device = below(4) ? GPURDMA_DEVICE_AUTO : GPURDMA_DEVICE_CPU,
                                     .timeout_ms = PATIENCE_MS};
  return MAKE(CONTEXT, gpurdma_context_create, &options);
}

static gpurdma_status create_stream(void) {
  return MAKE(STREAM, (below(2) ? gpurdma_stream_create : gpurdma_context_stream), any(CONTEXT));
}

static gpurdma_status order_streams(void) {
  return below(2) ? gpurdma_stream_wait_stream(any(STREAM), any(STREAM))
                  : gpurdma_stream_wait_exchange(any(STREAM), any(EXCHANGE));
}

static void dawdle(void *unused) {
  (void)unused;
  usleep(100);
}

static gpurdma_status delay_stream(void) { return gpurdma_stream_launch_host(any(STREAM), dawdle, NULL); }

static gpurdma_status synchronize(void) {
  return below(2) ? gpurdma_stream_synchronize(any(STREAM), PATIENCE_MS)
                  : gpurdma_context_synchronize(any(CONTEXT), PATIENCE_MS);
}

static gpurdma_status trim_pool(void) {
  return gpurdma_pool_trim(any(CONTEXT), below(2) ? GPURDMA_POOL_DEVICE : GPURDMA_POOL_PINNED);
}

static gpurdma_status create_exchange(void) {
  gpurdma_buffer buffers[] = {{.offset = 0, .bytes = some_bytes()},
                              {.offset = 8, .bytes = some_bytes(), .direction = below(4)}};
  gpurdma_exchange_options options = {.struct_size = sizeof options, .flags = below(4)};
  /* Other calls compute on these buffers without writing them first. */
  if (RUNNING_ON_VALGRIND) options.flags &= ~GPURDMA_EXCHANGE_UNINITIALIZED;
  return MAKE(EXCHANGE, gpurdma_exchange_create, any(CONTEXT), 24, buffers, COUNT(buffers), &options);
}

static gpurdma_status move_to_device(void) {
  return below(2) ? gpurdma_exchange_to_device(any(EXCHANGE), 0, PATIENCE_MS)
                  : gpurdma_exchange_to_device_async(any(EXCHANGE), any(STREAM), 0);
}

static gpurdma_status move_to_host(void) {
  return below(2) ? gpurdma_exchange_to_host(any(EXCHANGE), below(2), PATIENCE_MS)
                  : gpurdma_exchange_to_host_async(any(EXCHANGE), any(STREAM), below(2));
}

static void poll_from_callback(gpurdma_status status, void *exchange) {
  bool arrived;
  CHECK(status == GPURDMA_OK && gpurdma_exchange_poll(exchange, &arrived) != GPURDMA_ERROR_INTERNAL);
}

static gpurdma_status await_move(void) {
  gpurdma_exchange *exchange = any(EXCHANGE);
  return below(2) ? gpurdma_exchange_wait(exchange, PATIENCE_MS)
                  : gpurdma_exchange_notify(exchange, poll_from_callback, exchange);
}

static gpurdma_status lend(void) {
  gpurdma_exchange *exchange = any(EXCHANGE);
  gpurdma_stream *stream = any(STREAM);
  void *device;
  gpurdma_status status =
      gpurdma_exchange_lend(exchange, stream, GPURDMA_LOAN_READ_ONLY + below(2), &device, NULL);
  return status || below(2) ? status : gpurdma_exchange_end_loan(exchange, stream);
}

static gpurdma_status resize(void) { return gpurdma_exchange_resize(any(EXCHANGE), below(2), some_bytes()); }

static gpurdma_status mark_dirty(void) {
  return gpurdma_exchange_mark_dirty(any(EXCHANGE), below(2), below(64), below(64));
}

static gpurdma_status copy_on_host(void) {
  char bytes[64] = {1};
  return below(2) ? gpurdma_exchange_import(any(EXCHANGE), below(2), 0, bytes, sizeof bytes, below(2))
                  : gpurdma_exchange_export(any(EXCHANGE), below(2), 0, sizeof bytes, bytes);
}

const action memory_actions[] = {ACTION(create_context),
                                 ACTION(create_stream),
                                 ACTION(order_streams),
                                 ACTION(delay_stream),
                                 ACTION(synchronize),
                                 ACTION(trim_pool),
                                 ACTION(create_exchange),
                                 ACTION(move_to_device),
                                 ACTION(move_to_host),
                                 ACTION(await_move),
                                 ACTION(lend),
                                 ACTION(resize),
                                 ACTION(mark_dirty),
                                 ACTION(copy_on_host),
                                 ACTION(copy_on_host),
                                 {0}};
