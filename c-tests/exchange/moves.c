/* What a move copies, and what it leaves. */
#include "kit.h"

enum { BYTES = 100000 };

static void there_and_back(gpurdma_exchange *exchange, gpurdma_loan_kind kind) {
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  lend(exchange, NULL, kind);
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
}

static void the_device_struct_holds_device_pointers(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  sample *host = host_of(exchange), seen;
  CHECK(host->step == 0 && host->scratch == NULL && all_are(host->output, 0, BYTES));
  host->step = 7, host->nested.scale = 0.5;
  const unsigned char *host_input = host->input;
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));

  void *device;
  const sample *image;
  OK(gpurdma_exchange_lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY, &device, (const void **)&image));
  device_read(main_stream, &seen, device, sizeof seen);
  CHECK(!memcmp(&seen, image, sizeof seen) && seen.step == 7 && seen.nested.scale == 0.5);
  CHECK(seen.input != host_input && (uintptr_t)seen.nested.both % 256 == 0);
  CHECK(device_all_are(main_stream, seen.input, 1, BYTES));
  CHECK(device_all_are(main_stream, seen.nested.both, 2, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void each_buffer_follows_its_direction(void) {
  /* The second round gets the first one's memory back from the pools. */
  for (int round = 0; round < 2; round++) {
    gpurdma_exchange *exchange = make_sample(BYTES, 0);
    CHECK(all_are(host_of(exchange)->output, 0, BYTES));
    memset(host_of(exchange)->output, 3, BYTES);
    OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
    const sample *image = lend(exchange, NULL, GPURDMA_LOAN_MUTABLE);
    CHECK(device_all_are(main_stream, image->output, 0, BYTES));
    CHECK(device_all_are(main_stream, image->scratch, 0, BYTES));
    unsigned char *buffers[] = {image->input, image->nested.both, image->output, image->scratch};
    for (int i = 0; i < 4; i++) device_fill(main_stream, buffers[i], 10 + i, BYTES);
    OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));

    sample *host = host_of(exchange);
    CHECK(all_are(host->input, 1, BYTES) && all_are(host->nested.both, 11, BYTES));
    CHECK(all_are(host->output, 12, BYTES));
    OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
    image = lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY);
    CHECK(device_all_are(main_stream, image->input, 1, BYTES));
    CHECK(device_all_are(main_stream, image->scratch, 13, BYTES));
    OK(gpurdma_exchange_destroy(exchange));
  }
}

static void fields_come_back_only_on_request(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  const unsigned char *input = host_of(exchange)->input;
  for (uint32_t flags = 0, step = 5; flags <= GPURDMA_MOVE_FIELDS; flags++, step++) {
    host_of(exchange)->step = step;
    OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
    void *device;
    int sent;
    OK(gpurdma_exchange_lend(exchange, NULL, GPURDMA_LOAN_MUTABLE, &device, NULL));
    device_read(main_stream, &sent, device, sizeof sent);
    CHECK(sent == (int)step);
    device_fill(main_stream, device, 0x11, sizeof(sample));
    OK(gpurdma_exchange_to_host(exchange, flags, PATIENCE_MS));
    sample *host = host_of(exchange);
    CHECK(host->step == (flags ? 0x11111111 : (int)step) && host->input == input && !host->scratch);
  }
  OK(gpurdma_exchange_destroy(exchange));
}

static void nothing_returns_after_read_only_loans(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  there_and_back(exchange, GPURDMA_LOAN_MUTABLE);
  uint64_t before = counters().copies;
  there_and_back(exchange, GPURDMA_LOAN_READ_ONLY);
  CHECK(counters().copies == before + 1);
  there_and_back(exchange, GPURDMA_LOAN_MUTABLE);
  CHECK(counters().copies == before + 3);
  OK(gpurdma_exchange_destroy(exchange));
}

static void only_marked_ranges_move(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  OK(gpurdma_exchange_mark_dirty(exchange, BOTH, 0, 1));
  there_and_back(exchange, GPURDMA_LOAN_MUTABLE);
  sample *host = host_of(exchange);
  CHECK(all_are(host->nested.both, 2, BYTES)); /* the first move was whole in spite of the mark */

  memset(host->nested.both, 5, BYTES);
  OK(gpurdma_exchange_mark_rest_clean(exchange));
  OK(gpurdma_exchange_mark_dirty(exchange, BOTH, 1050, 100));
  OK(gpurdma_exchange_mark_dirty(exchange, BOTH, 1000, 100));
  OK(gpurdma_exchange_mark_dirty(exchange, BOTH, BYTES - 1, 1));
  gpurdma_counters before = counters();
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  CHECK(counters().copies == before.copies + 3);
  CHECK(counters().bytes_copied == before.bytes_copied + sizeof(sample) + 151);

  const sample *image = lend(exchange, NULL, GPURDMA_LOAN_MUTABLE);
  CHECK(device_all_are(main_stream, image->nested.both, 2, 1000));
  CHECK(device_all_are(main_stream, image->nested.both + 1000, 5, 150));
  device_fill(main_stream, image->nested.both, 6, BYTES);
  device_fill(main_stream, image->output, 7, BYTES);
  OK(gpurdma_exchange_mark_dirty(exchange, BOTH, 10, 20));
  FAILS(gpurdma_exchange_mark_dirty(exchange, INPUT, 0, 1), INVALID_ARGUMENT, "never moves to the host");
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
  CHECK(all_are(host->nested.both, 5, 10) && all_are(host->nested.both + 10, 6, 20));
  CHECK(all_are(host->nested.both + 30, 5, BYTES - 30) && all_are(host->output, 7, BYTES));

  there_and_back(exchange, GPURDMA_LOAN_MUTABLE); /* the marks are spent */
  CHECK(all_are(host->nested.both + 30, 5, BYTES - 30));
  OK(gpurdma_exchange_destroy(exchange));
}

static void a_thousand_buffers_are_one_copy(void) {
  enum { MANY = 1000 };
  static gpurdma_buffer buffers[MANY];
  for (size_t i = 0; i < MANY; i++)
    buffers[i] = (gpurdma_buffer){.offset = i * sizeof(void *), .bytes = i, .direction = i % 4};
  const gpurdma_exchange_options options = {.struct_size = sizeof options};
  gpurdma_exchange *exchange;
  unsigned char **host;
  OK(gpurdma_exchange_create(context, MANY * sizeof *host, buffers, MANY, &options, &exchange));
  OK(gpurdma_exchange_host(exchange, (void **)&host));
  CHECK(host[0] == NULL);
  for (size_t i = 4; i < MANY; i += 4) memset(host[i], i % 251, i);
  uint64_t before = counters().copies;
  there_and_back(exchange, GPURDMA_LOAN_MUTABLE);
  CHECK(counters().copies == before + 2);
  for (size_t i = 4; i < MANY; i += 4) CHECK(all_are(host[i], i % 251, i) && all_are(host[i + 2], 0, i + 2));
  OK(gpurdma_exchange_destroy(exchange));
}

static void a_changed_pointer_is_reported_and_a_nulled_one_mended(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  sample *host = host_of(exchange);
  unsigned char *input = host->input, elsewhere[1];
  host->input = elsewhere;
  FAILS(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS), INVALID_ARGUMENT, "buffer 0's pointer");
  *host = (sample){.step = 3};
  there_and_back(exchange, GPURDMA_LOAN_MUTABLE);
  CHECK(host->step == 3 && host->input == input && all_are(host->nested.both, 2, BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

/* Random marks, resizes and device writes, against a model of both sides. */
static void random_histories_match_a_model(void) {
  enum { BUFFERS = 6, MOST = 1500 };
  static unsigned char model[2][BUFFERS][MOST], seen[MOST];
  gpurdma_buffer buffers[BUFFERS];
  unsigned seed = 5;
  for (size_t i = 0; i < BUFFERS; i++) buffers[i] = (gpurdma_buffer){.offset = i * 8, .bytes = 100 * i + 56};
  gpurdma_exchange *exchange;
  OK(gpurdma_exchange_create(context, BUFFERS * 8, buffers, BUFFERS, NULL, &exchange));
  for (int move = 0; move < 400; move++) {
    int side = move % 2;
    unsigned char *const *pointers =
        side ? (void *)lend(exchange, NULL, GPURDMA_LOAN_MUTABLE) : host_of(exchange);
    for (size_t i = 0; i < BUFFERS; i++) {
      size_t size = buffers[i].bytes;
      if (side) device_read(main_stream, seen, pointers[i], size);
      CHECK(!memcmp(side ? seen : pointers[i], model[side][i], size));
      bool fresh = move == 0, marks = rand_r(&seed) % 2;
      if (!side && rand_r(&seed) % 16 == 0) {
        memset(model[0][i] + size, 0, MOST - size);
        OK(gpurdma_exchange_resize(exchange, i, size = buffers[i].bytes = 1 + rand_r(&seed) % MOST));
        fresh = true;
      }
      size_t start = rand_r(&seed) % 2 ? 0 : rand_r(&seed) % size, byte = rand_r(&seed) % 256;
      size_t bytes = rand_r(&seed) % 2 ? size - start : rand_r(&seed) % (size - start);
      memset(model[side][i], byte, size);
      side ? device_fill(main_stream, pointers[i], byte, size) : (void)memset(pointers[i], byte, size);
      if (marks) OK(gpurdma_exchange_mark_dirty(exchange, i, start, bytes));
      if (fresh || !marks) start = 0, bytes = size;
      memset(model[!side][i] + start, byte, bytes);
    }
    OK(side ? gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS)
            : gpurdma_exchange_to_device_async(exchange, NULL, 0));
  }
  OK(gpurdma_exchange_destroy(exchange));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(the_device_struct_holds_device_pointers),
                             CASE(each_buffer_follows_its_direction),
                             CASE(fields_come_back_only_on_request),
                             CASE(nothing_returns_after_read_only_loans),
                             CASE(only_marked_ranges_move),
                             CASE(a_thousand_buffers_are_one_copy),
                             CASE(a_changed_pointer_is_reported_and_a_nulled_one_mended),
                             CASE(random_histories_match_a_model)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
