/* Resizing, adopting, importing, pooling and guarding. */
#include <pthread.h>
#include <unistd.h>

#include "kit.h"

enum { BYTES = 5000, LARGE = (20 << 20) + 123 };

/* Checks that the device got `sent` in `both`, and has it write `answer` there. */
static void round_trip(gpurdma_exchange *exchange, int sent, int answer, size_t bytes) {
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  const sample *image = lend(exchange, NULL, GPURDMA_LOAN_MUTABLE);
  CHECK(device_all_are(main_stream, image->nested.both, sent, bytes));
  device_fill(main_stream, image->nested.both, answer, bytes);
  OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
  CHECK(all_are(host_of(exchange)->nested.both, answer, bytes));
}

static void resizing_keeps_the_contents(void) {
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  sample *host = host_of(exchange);
  const unsigned char *input = host->input, *both = host->nested.both;
  OK(gpurdma_exchange_resize(exchange, BOTH, 100));
  OK(gpurdma_exchange_resize(exchange, BOTH, BYTES));
  CHECK(host->nested.both == both && all_are(both, 2, 100) && all_are(both + 100, 0, BYTES - 100));

  OK(gpurdma_exchange_resize(exchange, BOTH, 100 * BYTES));
  OK(gpurdma_exchange_resize(exchange, SCRATCH, 100 * BYTES));
  CHECK(all_are(host->nested.both, 2, 100) && all_are(host->nested.both + 100, 0, 100 * BYTES - 100));
  CHECK(host->input == input && all_are(input, 1, BYTES));
  gpurdma_buffer_info info = {.struct_size = sizeof info};
  OK(gpurdma_exchange_query_buffer(exchange, SCRATCH, &info));
  CHECK(info.bytes == 100 * BYTES && info.direction == GPURDMA_DIRECTION_SCRATCH);
  CHECK(info.offset == offsetof(sample, scratch));
  memset(host->nested.both, 3, 100 * BYTES);
  round_trip(exchange, 3, 4, 100 * BYTES);

  OK(gpurdma_exchange_resize(exchange, BOTH, 0));
  CHECK(host->nested.both == NULL);
  OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
  const sample *image = lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY);
  CHECK(image->nested.both == NULL && device_all_are(main_stream, image->scratch, 0, 100 * BYTES));
  OK(gpurdma_exchange_destroy(exchange));
}

static void growing_step_by_step_allocates_seldom(void) {
  gpurdma_exchange *exchange = make_sample(0, 0);
  uint64_t before = pool_info(GPURDMA_POOL_PINNED).allocations;
  for (size_t bytes = 0; bytes < 100000; bytes += 16) OK(gpurdma_exchange_resize(exchange, BOTH, bytes));
  CHECK(pool_info(GPURDMA_POOL_PINNED).allocations < before + 100);
  OK(gpurdma_exchange_destroy(exchange));
}

static void adopted_memory_is_the_buffer(void) {
  /* Neighbours that share a page, at odd addresses. */
  unsigned char *block = malloc(2 * BYTES + 1), *mine = block + 1, *neighbour = mine + BYTES;
  void *device = device_allocate(BYTES);
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  memset(mine, 5, BYTES);
  memset(neighbour, 6, BYTES);
  OK(gpurdma_exchange_adopt(exchange, BOTH, mine, device, BYTES));
  OK(gpurdma_exchange_adopt(exchange, BOTH, mine, device, BYTES));
  OK(gpurdma_exchange_adopt(exchange, INPUT, neighbour, NULL, BYTES));
  CHECK(host_of(exchange)->nested.both == mine);
  round_trip(exchange, 5, 7, BYTES);
  CHECK(device_all_are(main_stream, device, 7, BYTES) && all_are(neighbour, 6, BYTES));

  OK(gpurdma_exchange_resize(exchange, BOTH, BYTES / 2));
  CHECK(host_of(exchange)->nested.both == mine);
  OK(gpurdma_exchange_resize(exchange, BOTH, 2 * BYTES));
  CHECK(host_of(exchange)->nested.both != mine);
  round_trip(exchange, 7, 8, BYTES / 2);
  CHECK(all_are(mine, 7, BYTES));
  if (on_gpu) {
    FAILS(gpurdma_exchange_adopt(exchange, BOTH, device, NULL, BYTES), INVALID_ARGUMENT, "is on a GPU");
    FAILS(gpurdma_exchange_adopt(exchange, BOTH, NULL, mine, BYTES), INVALID_ARGUMENT, "is not on cuda:0");
  }
  OK(gpurdma_exchange_destroy(exchange));
  device_free(device);
  free(block);
}

static void more_of_the_same_memory_can_be_adopted(void) {
  unsigned char *mine = memset(malloc(100 * BYTES), 5, 100 * BYTES);
  gpurdma_exchange *exchange = make_sample(BYTES, 0);
  OK(gpurdma_exchange_adopt(exchange, BOTH, mine, NULL, BYTES));
  OK(gpurdma_exchange_adopt(exchange, BOTH, mine, NULL, 100 * BYTES));
  round_trip(exchange, 5, 6, 100 * BYTES);
  OK(gpurdma_exchange_adopt(exchange, BOTH, mine + BYTES, NULL, 50 * BYTES));
  round_trip(exchange, 6, 7, 50 * BYTES);
  CHECK(all_are(mine, 6, BYTES) && all_are(mine + BYTES, 7, 50 * BYTES));
  OK(gpurdma_exchange_destroy(exchange));
  free(mine);
}

static void adopted_memory_may_be_shared_by_exchanges(void) {
  unsigned char *mine = memset(malloc(100 * BYTES), 5, 100 * BYTES);
  gpurdma_exchange *first = make_sample(BYTES, 0), *second = make_sample(BYTES, 0);
  OK(gpurdma_exchange_adopt(first, BOTH, mine, NULL, 100 * BYTES));
  OK(gpurdma_exchange_adopt(second, BOTH, mine, NULL, 100 * BYTES));
  OK(gpurdma_exchange_destroy(first));
  /* A copy from memory that was no longer pinned would block here. */
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(second, NULL, 0));
  lend(second, NULL, GPURDMA_LOAN_MUTABLE);
  OK(gpurdma_exchange_to_host_async(second, NULL, 0));
  resume();
  OK(gpurdma_exchange_wait(second, PATIENCE_MS));
  round_trip(second, 5, 6, 100 * BYTES);
  OK(gpurdma_exchange_destroy(second));
  free(mine);
}

static void *resume_soon(void *unused) {
  usleep(50000);
  resume();
  return unused;
}

static void destroy_waits_for_a_move_into_adopted_memory(void) {
  unsigned char *mine = calloc(BYTES, 1);
  const gpurdma_buffer buffer = {.offset = offsetof(sample, output), .bytes = BYTES, .host_memory = mine};
  gpurdma_exchange *exchange;
  OK(gpurdma_exchange_create(context, sizeof(sample), &buffer, 1, NULL, &exchange));
  stall(main_stream);
  OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
  device_fill(main_stream, lend(exchange, NULL, GPURDMA_LOAN_MUTABLE)->output, 9, BYTES);
  OK(gpurdma_exchange_to_host_async(exchange, NULL, 0));
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, resume_soon, NULL));
  OK(gpurdma_exchange_destroy(exchange));
  CHECK(all_are(mine, 9, BYTES));
  pthread_join(thread, NULL);
  free(mine);
}

static void pageable_memory_goes_in_and_out(void) {
  unsigned char *source = malloc(LARGE), *seen = malloc(LARGE);
  gpurdma_exchange *exchange = make_sample(0, 0);
  OK(gpurdma_exchange_resize(exchange, BOTH, LARGE));
  for (uint32_t flags = 0; flags <= GPURDMA_IMPORT_SEND; flags++) {
    for (size_t i = 0; i < LARGE; i++) source[i] = (i + flags) % 251;
    uint64_t before = counters().bytes_copied;
    OK(gpurdma_exchange_import(exchange, BOTH, 0, source, LARGE, flags));
    OK(gpurdma_exchange_import(exchange, BOTH, 77, memset(source + 77, 255, 3), 3, 0));
    OK(gpurdma_exchange_to_device(exchange, 0, PATIENCE_MS));
    CHECK(counters().bytes_copied - before == sizeof(sample) + LARGE + 3 * flags);
    device_read(main_stream, seen, lend(exchange, NULL, GPURDMA_LOAN_READ_ONLY)->nested.both, LARGE);
    CHECK(!memcmp(seen, source, LARGE));
    OK(gpurdma_exchange_to_host(exchange, 0, PATIENCE_MS));
    OK(gpurdma_exchange_export(exchange, BOTH, 5, LARGE - 5, seen));
    CHECK(!memcmp(seen, source + 5, LARGE - 5));
  }
  OK(gpurdma_exchange_destroy(exchange));
  free(source);
  free(seen);
}

static void pinned_memory_is_pooled_capped_and_trimmed(void) {
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_PINNED));
  OK(gpurdma_exchange_destroy(make_sample(1 << 20, 0)));
  gpurdma_pool_info first = pool_info(GPURDMA_POOL_PINNED);
  OK(gpurdma_exchange_destroy(make_sample(1 << 20, 0)));
  CHECK(first.bytes_cached >= 3 << 20 && pool_info(GPURDMA_POOL_PINNED).allocations == first.allocations);
  OK(gpurdma_pool_trim(context, GPURDMA_POOL_PINNED));
  CHECK(pool_info(GPURDMA_POOL_PINNED).bytes_cached == 0);
  OK(gpurdma_pool_set_cache_limit(context, GPURDMA_POOL_PINNED, 1 << 20));
  OK(gpurdma_exchange_destroy(make_sample(1 << 20, 0)));
  CHECK(pool_info(GPURDMA_POOL_PINNED).bytes_cached <= 1 << 20);
  OK(gpurdma_pool_set_cache_limit(context, GPURDMA_POOL_PINNED, 1 << 30));
}

static bool is_readable(const void *memory) {
  FILE *maps = fopen("/proc/self/maps", "r");
  size_t start, end;
  char right;
  bool readable = false;
  while (fscanf(maps, "%zx-%zx %c%*[^\n]", &start, &end, &right) == 3)
    readable |= start <= (size_t)memory && (size_t)memory < end && right == 'r';
  fclose(maps);
  return readable;
}

static void guarded_pointers_fault_while_the_exchange_is_away(void) {
  for (uint32_t flags = 0; flags <= GPURDMA_EXCHANGE_GUARD; flags += GPURDMA_EXCHANGE_GUARD) {
    setenv("GPURDMA_EXCHANGE_GUARD", flags ? "off" : " On ", 1);
    gpurdma_exchange *exchange = make_sample(BYTES, flags);
    unsetenv("GPURDMA_EXCHANGE_GUARD");
    OK(gpurdma_exchange_resize(exchange, OUTPUT, 10 * BYTES));
    const sample *host = host_of(exchange), stale = *host;
    stall(main_stream);
    OK(gpurdma_exchange_to_device_async(exchange, NULL, 0));
    CHECK(!is_readable(host) && !is_readable(stale.input) && !is_readable(stale.output));
    OK(gpurdma_exchange_to_host_async(exchange, NULL, 0));
    CHECK(!is_readable(stale.input));
    resume();
    OK(gpurdma_exchange_wait(exchange, PATIENCE_MS));
    CHECK(is_readable(host) && is_readable(stale.input) && is_readable(stale.output));
    round_trip(exchange, 2, 3, BYTES);
    OK(gpurdma_exchange_destroy(exchange));
    CHECK(!is_readable(stale.input));
  }
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(resizing_keeps_the_contents),
                             CASE(growing_step_by_step_allocates_seldom),
                             CASE(adopted_memory_is_the_buffer),
                             CASE(more_of_the_same_memory_can_be_adopted),
                             CASE(adopted_memory_may_be_shared_by_exchanges),
                             CASE(destroy_waits_for_a_move_into_adopted_memory),
                             CASE(pageable_memory_goes_in_and_out),
                             CASE(pinned_memory_is_pooled_capped_and_trimmed),
                             CASE(guarded_pointers_fault_while_the_exchange_is_away)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
