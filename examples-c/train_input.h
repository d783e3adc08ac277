/* The flags and the data file of the training examples. */
#ifndef TRAIN_INPUT_H
#define TRAIN_INPUT_H

#include <gpurdma.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIE(...) (fputs("train: ", stderr), fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
#define TRY(call) ((call) == GPURDMA_OK ? (void)0 : DIE("%s", gpurdma_last_error()))

typedef struct {
  const char *data;
  long steps;
  double rate;
} settings;

#define NOT_FINITE "the loss at step %ld is not finite; lower --lr, or look for NaN in the data"

static inline settings parse_flags(char **argv) {
  const char *usage =
      "usage: train [--data FILE] [--steps S] [--lr L]\n"
      "FILE is safetensors with x_train [N,D] f32, y_train [N] i64, and likewise x_test and y_test.";
  settings chosen = {"examples-c/data/digits.safetensors", 300, 0.2};
  for (char **next = argv + 1; *next; next++) {
    if (!strcmp(*next, "--help") || !strcmp(*next, "-h")) puts(usage), exit(0);
    char *flag = *next, *value = strchr(flag, '='), *end = NULL;
    if (value) *value++ = '\0';
    if (strcmp(flag, "--data") && strcmp(flag, "--steps") && strcmp(flag, "--lr"))
      DIE("unknown argument \"%s\"\n%s", flag, usage);
    if (!value && !(value = *++next)) DIE("%s needs a value", flag);
    if (!strcmp(flag, "--data")) chosen.data = value;
    if (!strcmp(flag, "--steps")) chosen.steps = strtol(value, &end, 10);
    if (!strcmp(flag, "--lr")) chosen.rate = strtod(value, &end);
    if (end && (end == value || *end || chosen.steps < 0 || chosen.rate < 0 || !isfinite(chosen.rate)))
      DIE("%s takes a %snumber that is not negative, not \"%s\"", flag, flag[2] == 's' ? "whole " : "",
          value);
  }
  return chosen;
}

/* The training or the test rows of a file. */
typedef struct {
  gpurdma_archive *file;
  const char *x, *y;
  int64_t rows, columns, classes;
} table;

static inline gpurdma_archive_entry find_entry(gpurdma_archive *file, const char *name, gpurdma_dtype dtype,
                                               size_t rank) {
  gpurdma_archive_entry entry;
  entry.struct_size = sizeof entry;
  TRY(gpurdma_archive_find(file, name, &entry));
  if (entry.dtype != dtype) DIE("%s must be of type %s", name, dtype == GPURDMA_F32 ? "F32" : "I64");
  if (entry.rank != rank) DIE("%s must have %zu dimension(s), and has %zu", name, rank, entry.rank);
  return entry;
}

static inline table find_table(gpurdma_archive *file, const char *x, const char *y) {
  gpurdma_archive_entry features = find_entry(file, x, GPURDMA_F32, 2),
                        labels = find_entry(file, y, GPURDMA_I64, 1);
  table found = {file, x, y, features.shape[0], features.shape[1], 0};
  if (labels.shape[0] != found.rows)
    DIE("%s has %" PRId64 " rows, but %s has %" PRId64, x, found.rows, y, labels.shape[0]);
  int64_t *label = (int64_t *)malloc(labels.bytes + 1);
  if (!label) DIE("there is no memory for %s", y);
  TRY(gpurdma_archive_read(file, y, 0, labels.bytes, label));
  for (int64_t row = 0; row < found.rows; row++) {
    if (label[row] < 0 || label[row] >= 1 << 24)
      DIE("%s has the label %" PRId64 " in row %" PRId64 "; labels go from 0 to 2^24 - 1", y, label[row],
          row);
    if (label[row] >= found.classes) found.classes = label[row] + 1;
  }
  free(label);
  return found;
}

/* Both tables get the whole file's number of classes. The caller destroys their `file`. */
static inline void open_tables(const char *path, table *train, table *test) {
  gpurdma_archive *file;
  TRY(gpurdma_archive_open(path, &file));
  *train = find_table(file, "x_train", "y_train");
  *test = find_table(file, "x_test", "y_test");
  if (train->rows == 0) DIE("x_train has no rows");
  if (test->columns != train->columns)
    DIE("x_train has %" PRId64 " columns, but x_test has %" PRId64, train->columns, test->columns);
  train->classes = test->classes = train->classes > test->classes ? train->classes : test->classes;
}

#endif
