/* Pushes every tensor of a safetensors file from rank 0 to the others, as a trainer does for its
 * inference workers, and verifies what arrived. Only rank 0 needs the file:
 *
 *   scripts/ranks 3 build/bin/weight_sync model.safetensors
 */
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void fail(const char *message) {
  fprintf(stderr, "weight_sync: %s\n", message);
  exit(1);
}

#define TRY(call) ((call) == GPURDMA_OK ? (void)0 : fail(gpurdma_last_error()))

/* What the other ranks need to know of a tensor. */
typedef struct {
  char name[512];
  gpurdma_archive_entry entry;
  uint64_t checksum;
} manifest;

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) fail("out of memory");
  return memory;
}

/* FNV-1a, by words. The last is padded with zeros. */
static uint64_t checksum(const uint64_t *words, size_t bytes) {
  uint64_t sum = 0xcbf29ce484222325;
  for (size_t i = 0; i < (bytes + 7) / 8; i++) sum = (sum ^ words[i]) * 0x100000001b3;
  return sum;
}

static void describe(gpurdma_archive *file, size_t index, manifest *out) {
  size_t length;
  TRY(gpurdma_archive_name(file, index, sizeof out->name, out->name, &length));
  if (length >= sizeof out->name) fail("a tensor's name has more than 511 bytes");
  out->entry.struct_size = sizeof out->entry;
  TRY(gpurdma_archive_find(file, out->name, &out->entry));
  uint64_t *words = allocate(out->entry.bytes / 8, 8);
  TRY(gpurdma_archive_read(file, out->name, 0, out->entry.bytes, words));
  out->checksum = checksum(words, out->entry.bytes);
  free(words);
}

static bool is_intact(gpurdma_scope *scope, gpurdma_tensor *tensor, const manifest *expected) {
  uint64_t *words = allocate(expected->entry.bytes / 8, 8);
  TRY(gpurdma_tensor_read(scope, tensor, expected->entry.bytes, words));
  bool matches = checksum(words, expected->entry.bytes) == expected->checksum;
  if (!matches) fprintf(stderr, "weight_sync: %s differs from the file\n", expected->name);
  free(words);
  return matches;
}

static void share(gpurdma_group *group, void *data, size_t bytes) {
  TRY(gpurdma_group_broadcast(group, 0, &(gpurdma_payload){.data = data, .count = bytes, .dtype = GPURDMA_U8},
                              NULL));
}

static double seconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
  if (argc != 2) fail("give one argument, a safetensors file");
  gpurdma_group *group;
  gpurdma_context *context;
  gpurdma_scope *scope;
  gpurdma_group_info place = {.struct_size = sizeof place};
  TRY(gpurdma_group_join(NULL, &group));
  TRY(gpurdma_group_query(group, &place));
  TRY(gpurdma_group_context(group, &context));
  TRY(gpurdma_scope_create(context, &scope));

  gpurdma_archive *file = NULL;
  size_t count = 0, bytes = 0;
  if (place.rank == 0) {
    TRY(gpurdma_archive_open(argv[1], &file));
    TRY(gpurdma_archive_count(file, &count));
  }
  share(group, &count, sizeof count);
  manifest *list = allocate(count, sizeof *list);
  for (size_t i = 0; file && i < count; i++) describe(file, i, &list[i]);
  share(group, list, count * sizeof *list);

  gpurdma_tensor **weights = allocate(count, sizeof *weights);
  for (size_t i = 0; i < count; i++) {
    const gpurdma_archive_entry *entry = &list[i].entry;
    weights[i] = file ? gpurdma_op_load(scope, file, list[i].name)
                      : gpurdma_op_empty(scope, entry->dtype, entry->shape, entry->rank);
    bytes += entry->bytes;
  }
  TRY(gpurdma_scope_status(scope));

  TRY(gpurdma_group_barrier(group, NULL));
  double start = seconds();
  for (size_t i = 0; i < count; i++)
    TRY(gpurdma_group_broadcast(group, 0, &(gpurdma_payload){.tensor = weights[i]}, NULL));
  TRY(gpurdma_group_barrier(group, NULL));
  double elapsed = seconds() - start;

  int64_t damaged = 0;
  for (size_t i = 0; i < count; i++) damaged += !is_intact(scope, weights[i], &list[i]);
  gpurdma_payload total = {.data = &damaged, .count = 1, .dtype = GPURDMA_I64};
  TRY(gpurdma_group_all_reduce(group, GPURDMA_REDUCE_SUM, &total, NULL, NULL));
  if (place.rank == 0 && !damaged)
    printf("verified %zu tensors, %zu bytes, on %u ranks; pushed in %.3f s over %s (%s)\n", count, bytes,
           place.size, elapsed, place.engine_name, place.provider_name);

  free(weights);
  free(list);
  TRY(gpurdma_archive_destroy(file));
  TRY(gpurdma_scope_destroy(scope));
  TRY(gpurdma_context_destroy(context));
  TRY(gpurdma_group_destroy(group));
  return damaged != 0;
}
