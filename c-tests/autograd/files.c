/* Saving and loading safetensors files. */
#include <glob.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kit.h"

static char folder[] = "/tmp/gpurdma files XXXXXX", path[64];

static gpurdma_status save(tensor a) {
  return gpurdma_archive_save(s, path, (const char *[]){"a"}, &a, 1, NULL);
}

static tensor load(const char *name) {
  gpurdma_archive *archive;
  OK(gpurdma_archive_open(path, &archive));
  tensor loaded = OP(load, archive, name);
  OK(gpurdma_archive_destroy(archive));
  return loaded;
}

TENSOR_CASE(names_views_and_metadata_come_back) {
  const char *names[] = {"../\"b\"\n", "a"}, *keys[] = {"note"}, *values[] = {"caf\xc3\xa9"};
  const gpurdma_archive_save_options options = {sizeof options, keys, values, 1};
  tensor a = OP(reshape, VECTOR(1, 2, 3, 4), DIMS(2, 2)),
         both[] = {OP(cast, OP(permute, a, DIMS(1, 0)), GPURDMA_BF16), a};
  OK(gpurdma_archive_save(s, path, names, both, 2, &options));
  HOLDS(load(names[0]), 1, 3, 2, 4);
  CHECK(info_of(load(names[0])).dtype == GPURDMA_BF16 && !strcmp(info_of(load("a")).name, "a"));

  gpurdma_archive *archive;
  char text[16];
  size_t count;
  OK(gpurdma_archive_open(path, &archive));
  OK(gpurdma_archive_count(archive, &count));
  OK(gpurdma_archive_name(archive, 1, sizeof text, text, NULL));
  CHECK(count == 2 && !strcmp(text, "a"));
  OK(gpurdma_archive_metadata(archive, "note", sizeof text, text, NULL));
  CHECK(!strcmp(text, values[0]));
  OK(gpurdma_archive_destroy(archive));
  load("missing");
  REFUSED(INVALID_ARGUMENT, "no tensor \"missing\"");
}

TENSOR_CASE(a_failed_save_leaves_the_old_file_whole) {
  tensor large = OP(copy, OP(ones, GPURDMA_F32, DIMS(100000)));
  OK(save(VECTOR(1, 2)));
  OK(gpurdma_tensor_eval(s, &large, 1));
  HOLDS(SUM(large), 100000);
  struct rlimit usual;
  CHECK(!getrlimit(RLIMIT_FSIZE, &usual));
  CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, usual.rlim_max}));
  save(large);
  CHECK(!setrlimit(RLIMIT_FSIZE, &usual));
  REFUSED(IO, "File too large");
  HOLDS(load("a"), 1, 2);

  char pattern[64];
  glob_t left;
  snprintf(pattern, sizeof pattern, "%s/{*,.??*}", folder);
  CHECK(!glob(pattern, GLOB_BRACE, NULL, &left) && left.gl_pathc == 1);
  globfree(&left);
}

TENSOR_CASE(a_save_goes_through_a_link_to_a_file_that_is_not_there_yet) {
  char link[80];
  tensor a = VECTOR(4, 5);
  snprintf(link, sizeof link, "%s/latest", folder);
  unlink(path);
  CHECK(!symlink("tensors", link));
  OK(gpurdma_archive_save(s, link, (const char *[]){"a"}, &a, 1, NULL));
  CHECK(!unlink(link));
  HOLDS(load("a"), 4, 5);
}

TENSOR_CASE(a_save_to_the_descriptor_of_a_deleted_file_is_refused) {
  char link[40];
  tensor a = VECTOR(1);
  FILE *deleted = fopen(path, "w");
  CHECK(deleted && !unlink(path));
  snprintf(link, sizeof link, "/proc/self/fd/%d", fileno(deleted));
  gpurdma_archive_save(s, link, (const char *[]){"a"}, &a, 1, NULL);
  REFUSED(IO, link);
  CHECK(!fclose(deleted));
}

TENSOR_CASE(equal_contents_give_equal_files) {
  const char *words[] = {"e", "d", "c", "b", "a"};
  const gpurdma_archive_save_options options = {sizeof options, words, words, COUNT(words)};
  char bytes[2][256] = {0};
  tensor a = VECTOR(1);
  for (int i = 0; i < 10; i++) {
    OK(gpurdma_archive_save(s, path, words, &a, 1, &options));
    FILE *file = fopen(path, "rb");
    CHECK(fread(bytes[i > 0], 1, sizeof *bytes, file) > 0 && !fclose(file));
    CHECK(i == 0 || !memcmp(bytes[0], bytes[1], sizeof *bytes));
  }
}

TENSOR_CASE(a_file_that_is_cut_off_anywhere_is_refused) {
  OK(save(VECTOR(1, 2, 3)));
  gpurdma_archive *open, *archive;
  OK(gpurdma_archive_open(path, &open));
  for (off_t size = 70; size >= 0; size--) {
    CHECK(!truncate(path, size));
    FAILS(gpurdma_archive_open(path, &archive), FORMAT, "cut off");
  }
  OP(load, open, "a");
  REFUSED(IO, path);
  OK(gpurdma_archive_destroy(open));
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(names_views_and_metadata_come_back),
                             CASE(a_failed_save_leaves_the_old_file_whole),
                             CASE(a_save_goes_through_a_link_to_a_file_that_is_not_there_yet),
                             CASE(a_save_to_the_descriptor_of_a_deleted_file_is_refused),
                             CASE(equal_contents_give_equal_files),
                             CASE(a_file_that_is_cut_off_anywhere_is_refused)};
  OK(gpurdma_context_destroy(context_or_skip()));
  CHECK(mkdtemp(folder));
  snprintf(path, sizeof path, "%s/tensors", folder);
  int status = run_tensor_cases(cases, COUNT(cases), argc, argv);
  CHECK(!unlink(path) && !rmdir(folder));
  return status;
}
