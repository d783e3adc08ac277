/* Every call in every state. */
#include "kit.h"

enum { BYTES = 512 };

typedef enum { HOST = 1, TO_DEVICE = 2, DEVICE = 4, READ_LOAN = 8, WRITE_LOAN = 16, TO_HOST = 32 } situation;
enum {
  LENT = READ_LOAN | WRITE_LOAN,
  DEVICE_SIDE = TO_DEVICE | DEVICE | LENT,
  MOVING = TO_DEVICE | TO_HOST,
  ANY = HOST | DEVICE_SIDE | TO_HOST
};

static const struct {
  situation situation;
  gpurdma_exchange_state state;
  const char *words;
} situations[] = {{HOST, GPURDMA_STATE_ON_HOST, "is on the host"},
                  {TO_DEVICE, GPURDMA_STATE_MOVING_TO_DEVICE, "is moving to the device"},
                  {DEVICE, GPURDMA_STATE_ON_DEVICE, "is on the device"},
                  {READ_LOAN, GPURDMA_STATE_ON_DEVICE, "is on the device"},
                  {WRITE_LOAN, GPURDMA_STATE_ON_DEVICE, "is on the device"},
                  {TO_HOST, GPURDMA_STATE_MOVING_TO_HOST, "is moving to the host"}};

static gpurdma_exchange *exchange_in(situation wanted) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  if (wanted & (DEVICE | LENT | TO_HOST)) OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  if (wanted & LENT)
    lend(exchange, NULL, wanted == READ_LOAN ? GPURDMA_LOAN_READ_ONLY : GPURDMA_LOAN_MUTABLE);
  if (wanted & MOVING) stall(other_stream);
  if (wanted == TO_DEVICE) OK(gpurdma_exchange_to_device_async(exchange, other_stream, 0));
  if (wanted == TO_HOST) OK(gpurdma_exchange_to_host_async(exchange, other_stream, 0));
  return exchange;
}

static void ignore(gpurdma_status status, void *data) { (void)status, (void)data; }

static void check_outcome(const char *call, size_t row, gpurdma_exchange *exchange, gpurdma_status status,
                          int succeeds, int times_out) {
  situation now = situations[row].situation;
  gpurdma_status expected = now & times_out  ? GPURDMA_ERROR_TIMEOUT
                            : now & succeeds ? GPURDMA_OK
                                             : GPURDMA_ERROR_WRONG_STATE;
  bool refused = status == GPURDMA_ERROR_WRONG_STATE;
  if (status != expected || (refused && !strstr(gpurdma_last_error(), situations[row].words)))
    FAIL("%s in situation %d gave %s (%s)", call, now, gpurdma_status_name(status), gpurdma_last_error());
  if (refused) CHECK(state_of(exchange) == situations[row].state);
  if (now & MOVING) resume();
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  OK(gpurdma_stream_synchronize(other_stream, PATIENCE_MS));
  OK(gpurdma_exchange_destroy(exchange));
}

#define TRY_EVERYWHERE(call, succeeds, times_out) \
  for (size_t row = 0; row < COUNT(situations); row++) { \
    gpurdma_exchange *exchange = exchange_in(situations[row].situation); \
    int64_t timeout = situations[row].situation & MOVING ? 5 : PATIENCE_MS; \
    (void)timeout; \
    CHECK(state_of(exchange) == situations[row].state); \
    check_outcome(#call, row, exchange, call, succeeds, times_out); \
  }

static void host_calls(void) {
  static char memory[BYTES];
  void *host;
  TRY_EVERYWHERE(gpurdma_exchange_host(exchange, &host), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_resize(exchange, BOTH, 2 * BYTES), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_adopt(exchange, BOTH, memory, NULL, BYTES), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_import(exchange, BOTH, 0, memory, BYTES, 0), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_import(exchange, BOTH, 0, memory, BYTES, GPURDMA_IMPORT_SEND), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_export(exchange, BOTH, 0, BYTES, memory), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_to_device(exchange, 0, timeout), HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_to_device_async(exchange, NULL, 0), HOST, 0);
}

static void device_calls(void) {
  void *device;
  TRY_EVERYWHERE(gpurdma_exchange_lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY, &device, NULL), DEVICE_SIDE,
                 0);
  TRY_EVERYWHERE(gpurdma_exchange_lend(exchange, NULL, GPURDMA_LOAN_MUTABLE, &device, NULL), DEVICE_SIDE, 0);
  TRY_EVERYWHERE(gpurdma_exchange_end_loan(exchange, NULL), LENT, 0);
  TRY_EVERYWHERE(gpurdma_exchange_to_host(exchange, 0, timeout), DEVICE_SIDE, TO_DEVICE);
  TRY_EVERYWHERE(gpurdma_exchange_to_host_async(exchange, NULL, GPURDMA_MOVE_FIELDS), DEVICE_SIDE, 0);
}

static void calls_for_either_side(void) {
  gpurdma_buffer_info info = {.struct_size = sizeof info};
  bool arrived;
  TRY_EVERYWHERE(gpurdma_exchange_mark_dirty(exchange, BOTH, 0, 1), ANY & ~TO_HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_mark_rest_clean(exchange), ANY & ~TO_HOST, 0);
  TRY_EVERYWHERE(gpurdma_exchange_query_buffer(exchange, BOTH, &info), ANY, 0);
  TRY_EVERYWHERE(gpurdma_exchange_poll(exchange, &arrived), ANY, 0);
  TRY_EVERYWHERE(gpurdma_exchange_wait(exchange, timeout), ANY, MOVING);
  TRY_EVERYWHERE(gpurdma_exchange_notify(exchange, ignore, NULL), ANY, 0);
  TRY_EVERYWHERE(gpurdma_stream_wait_exchange(main_stream, exchange), ANY, 0);
}

static void destroy(void) {
  for (size_t row = 0; row < COUNT(situations); row++) {
    gpurdma_exchange *exchange = exchange_in(situations[row].situation);
    OK(gpurdma_exchange_destroy(exchange));
    if (situations[row].situation & MOVING) resume();
    OK(gpurdma_stream_synchronize(other_stream, PATIENCE_MS));
    FAILS(gpurdma_exchange_wait(exchange, 0), INVALID_HANDLE, "destroyed");
  }
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(host_calls), CASE(device_calls), CASE(calls_for_either_side),
                             CASE(destroy)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
