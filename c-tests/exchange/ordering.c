/* Asynchrony: what waits for what, and what never waits. */
#include <pthread.h>
#include <semaphore.h>

#include "kit.h"

enum { BYTES = 300000 };

static void is_held_up(gpurdma_stream *stream) {
  FAILS(gpurdma_stream_synchronize(stream, 20), TIMEOUT, "20 ms");
}

static void the_host_is_kept_off_a_move_in_flight(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  void *host = &host;
  bool arrived = true;
  FAILS(gpurdma_exchange_host(exchange, &host), WRONG_STATE, "moving to the device");
  FAILS(gpurdma_exchange_import(exchange, INPUT, 0, "x", 1, 0), WRONG_STATE, "moving to the device");
  OK(gpurdma_exchange_poll(exchange, &arrived));
  CHECK(host == NULL && !arrived);
  resume();
  while (!arrived) OK(gpurdma_exchange_poll(exchange, &arrived));
  CHECK(device_all_are(main_stream, lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY)->input, 1, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void a_whole_round_is_queued_without_waiting(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  stall(other_stream);
  OK(gpurdma_exchange_to_device_async(exchange, other_stream, 0));
  const sample *image = lend(exchange, other_stream, GPURDMA_LOAN_MUTABLE);
  device_copy(other_stream, image->output, image->input, BYTES);
  OK(gpurdma_exchange_to_host_async(exchange, other_stream, 0));
  FAILS(gpurdma_exchange_wait(exchange, 10), TIMEOUT, "10 ms");
  resume();
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->output, 1, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void a_synchronous_move_that_times_out_goes_on(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  stall(main_stream);
  FAILS(gpurdma_exchange_to_device(exchange, 0, 0), TIMEOUT, "0 ms");
  CHECK(state_of(exchange) == GPURDMA_STATE_MOVING_TO_DEVICE);
  resume();
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  CHECK(state_of(exchange) == GPURDMA_STATE_ON_DEVICE);
  OK(gpurdma_exchange_destroy(exchange));
}

static void a_move_ends_although_its_stream_is_busy(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  stall(main_stream);
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  resume();
  OK(gpurdma_exchange_destroy(exchange));
}

static void a_loan_to_another_stream_follows_the_move(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  const sample *image = lend(exchange, other_stream, GPURDMA_LOAN_READ_ONLY);
  is_held_up(other_stream);
  resume();
  CHECK(device_all_are(other_stream, image->input, 1, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void the_move_back_follows_every_loan(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  const sample *image = lend(exchange, other_stream, GPURDMA_LOAN_MUTABLE);
  OK(gpurdma_stream_synchronize(other_stream, PATIENCE_MS)); /* an idle stream does not end a loan */
  stall(other_stream);
  device_fill(other_stream, image->output, 9, BYTES);
  FAILS(gpurdma_exchange_to_host(exchange, 0, 20), TIMEOUT, "20 ms");
  resume();
  OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->output, 9, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void loans_wait_only_where_they_conflict(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  gpurdma_exchange_info info = {.struct_size = sizeof info};
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  lend(exchange, other_stream, GPURDMA_LOAN_READ_ONLY);
  stall(other_stream);
  lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY);
  OK(gpurdma_stream_synchronize(main_stream, PATIENCE_MS));
  OK(gpurdma_exchange_query(exchange, &info));
  CHECK(info.loan_count == 2);
  lend(exchange, NULL, GPURDMA_LOAN_MUTABLE);
  is_held_up(main_stream);
  FAILS(gpurdma_exchange_end_loan(exchange, other_stream), WRONG_STATE, "not lent to this stream");
  resume();
  OK(gpurdma_exchange_destroy(exchange));
}

static void work_after_the_end_of_a_loan_holds_nothing_up(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  device_fill(other_stream, lend(exchange, other_stream, GPURDMA_LOAN_MUTABLE)->output, 4, BYTES);
  OK(gpurdma_exchange_end_loan(exchange, other_stream));
  stall(other_stream);
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
  resume();
  CHECK(all_are(host_of(exchange)->output, 4, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void streams_can_depend_on_moves_and_on_streams(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  gpurdma_stream *third;
  OK(gpurdma_stream_create(context, &third));
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  OK(gpurdma_stream_wait_exchange(other_stream, exchange));
  OK(gpurdma_stream_wait_stream(third, other_stream));
  is_held_up(other_stream);
  is_held_up(third);
  resume();
  OK(gpurdma_stream_synchronize(third, PATIENCE_MS));
  CHECK(state_of(exchange) == GPURDMA_STATE_ON_DEVICE);
  OK(gpurdma_stream_destroy(third));
  OK(gpurdma_exchange_destroy(exchange));
}

typedef struct {
  gpurdma_exchange *exchange; /* to read, if any */
  gpurdma_status status;
  bool saw_result;
  sem_t called;
} notice;

static void take_notice(gpurdma_status status, void *data) {
  notice *taken = data;
  taken->status = status;
  taken->saw_result = taken->exchange && all_are(host_of(taken->exchange)->output, 8, BYTES);
  sem_post(&taken->called);
}

static void a_callback_sees_the_result(void) {
  notice taken = {.exchange = make_sample(BYTES, 0), .status = -1};
  sem_init(&taken.called, 0, 0);
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(taken.exchange, NULL, 0));
  device_fill(main_stream, lend(taken.exchange, NULL, GPURDMA_LOAN_MUTABLE)->output, 8, BYTES);
  OK(gpurdma_exchange_to_host_async(taken.exchange, NULL, 0));
  OK(gpurdma_exchange_notify(taken.exchange, take_notice, &taken));
  is_held_up(main_stream);
  CHECK(sem_trywait(&taken.called) != 0);
  resume();
  sem_wait(&taken.called);
  CHECK(taken.status == GPURDMA_OK && taken.saw_result);
  OK(gpurdma_exchange_destroy(taken.exchange));
}

static void a_callback_outlives_its_exchange_and_hears_of_a_time_out(void) {
  gpurdma_context_options options = {.struct_size = sizeof options, .timeout_ms = 30};
  gpurdma_context *hasty;
  gpurdma_stream *stream;
  OK(gpurdma_context_create(&options, &hasty));
  OK(gpurdma_stream_create(hasty, &stream));
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  notice taken = {.status = -1};
  sem_init(&taken.called, 0, 0);
  stall(stream);
  OK(gpurdma_exchange_to_device_async(exchange, stream, 0));
  OK(gpurdma_exchange_notify(exchange, take_notice, &taken));
  OK(gpurdma_exchange_destroy(exchange));
  sem_wait(&taken.called);
  CHECK(taken.status == GPURDMA_ERROR_TIMEOUT);
  resume();
  OK(gpurdma_stream_synchronize(stream, PATIENCE_MS));
  OK(gpurdma_stream_destroy(stream));
  OK(gpurdma_context_destroy(hasty));
}

static void memory_freed_under_another_streams_loan_is_not_reused(void) {
  void *result = device_allocate(BYTES);
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  const unsigned char *input = lend(exchange, other_stream, GPURDMA_LOAN_READ_ONLY)->input;
  OK(gpurdma_stream_synchronize(other_stream, PATIENCE_MS));
  stall(other_stream);
  device_copy(other_stream, result, input, BYTES);
  OK(gpurdma_exchange_destroy(exchange));

  exchange = make_sample(BYTES, 0);
  memset(host_of(exchange)->input, 66, BYTES);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  CHECK(lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY)->input != input);
  resume();
  CHECK(device_all_are(other_stream, result, 1, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
  device_free(result);
}

static void memory_destroyed_in_flight_is_reused_only_after_the_move(void) {
  OK(gpurdma_stream_synchronize(main_stream, PATIENCE_MS));
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_PINNED));
  gpurdma_exchange *doomed = make_sample(BYTES, 0);
  const sample *place = host_of(doomed);
  OK(gpurdma_exchange_to_device(doomed, 0, PATIENCE_MS));
  lend(doomed, NULL, GPURDMA_LOAN_MUTABLE);
  stall(main_stream);
  OK(gpurdma_exchange_to_host_async(doomed, NULL, 0));
  OK(gpurdma_exchange_destroy(doomed));

  gpurdma_exchange *during = make_sample(BYTES, 0);
  memset(host_of(during)->nested.both, 66, BYTES);
  resume();
  OK(gpurdma_stream_synchronize(main_stream, PATIENCE_MS));
  CHECK(all_are(host_of(during)->nested.both, 66, BYTES));
  gpurdma_exchange *after = make_sample(BYTES, 0);
  CHECK(host_of(after) == place);
  OK(gpurdma_exchange_destroy(during));
  OK(gpurdma_exchange_destroy(after));
}

static void *use_at_random(void *exchange) {
  static _Atomic unsigned seeds;
  unsigned seed = ++seeds;
  for (int i = 0; i < 1500; i++) {
    gpurdma_stream *stream = rand_r(&seed) % 2 ? other_stream : NULL;
    unsigned char seen[64];
    void *device;
    gpurdma_status status;
    switch (rand_r(&seed) % 7) {
      case 0:
        status = gpurdma_exchange_to_device_async(exchange, stream, 0);
        break;
      case 1:
        status = gpurdma_exchange_to_host_async(exchange, stream, GPURDMA_MOVE_FIELDS);
        break;
      case 2:
        status = gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS);
        break;
      case 3:
        status = gpurdma_exchange_lend(exchange, stream, 1 + i % 2, &device, NULL);
        break;
      case 4:
        status = gpurdma_exchange_wait(exchange, PATIENCE_MS);
        break;
      case 5:
        status = gpurdma_exchange_resize(exchange, BOTH, sizeof seen + rand_r(&seed) % 90000);
        break;
      default:
        status = gpurdma_exchange_export(exchange, BOTH, 0, sizeof seen, seen);
        CHECK(status != GPURDMA_OK || all_are(seen, 2, sizeof seen));
    }
    CHECK(status == GPURDMA_OK || status == GPURDMA_ERROR_WRONG_STATE);
  }
  return NULL;
}

static void eight_threads_share_one_exchange(void) {
  gpurdma_exchange *exchange = make_sample(1000, 0);
  pthread_t threads[8];
  for (size_t i = 0; i < COUNT(threads); i++)
    CHECK(!pthread_create(&threads[i], NULL, use_at_random, exchange));
  for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
  OK(gpurdma_exchange_destroy(exchange));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(the_host_is_kept_off_a_move_in_flight),
                             CASE(a_whole_round_is_queued_without_waiting),
                             CASE(a_synchronous_move_that_times_out_goes_on),
                             CASE(a_move_ends_although_its_stream_is_busy),
                             CASE(a_loan_to_another_stream_follows_the_move),
                             CASE(the_move_back_follows_every_loan),
                             CASE(loans_wait_only_where_they_conflict),
                             CASE(work_after_the_end_of_a_loan_holds_nothing_up),
                             CASE(streams_can_depend_on_moves_and_on_streams),
                             CASE(a_callback_sees_the_result),
                             CASE(a_callback_outlives_its_exchange_and_hears_of_a_time_out),
                             CASE(memory_freed_under_another_streams_loan_is_not_reused),
                             CASE(memory_destroyed_in_flight_is_reused_only_after_the_move),
                             CASE(eight_threads_share_one_exchange)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
