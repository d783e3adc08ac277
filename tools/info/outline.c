#include "outline.h"

#include <inttypes.h>
#include <stdarg.h>

#include "cli.h"

static bool json;
static int depth;
static struct level {
  bool is_list, is_empty;
  bool is_item; /* a record in a list, whose first value shares the line of its dash */
} levels[8];

static void start_value(const char *key) {
  struct level *level = &levels[depth];
  if (json) {
    printf("%s\n%*s", level->is_empty ? "" : ",", 2 * depth + 2, "");
    if (key) printf("\"%s\": ", key);
  } else {
    bool is_first_line = level->is_empty && depth == 0;
    if (level->is_empty && level->is_item)
      putchar(' ');
    else if (!is_first_line)
      printf("\n%*s", 2 * depth, "");
    for (const char *letter = key; letter && *letter; letter++) putchar(*letter == '_' ? ' ' : *letter);
    putchar(key ? ':' : '-');
  }
  level->is_empty = false;
}

void outline_start(bool as_json) {
  json = as_json;
  levels[0].is_empty = true;
  if (json) putchar('{');
}

void outline_finish(void) {
  puts(json ? "\n}" : "");
  if (fflush(stdout)) cli_exit(1, "cannot write the output: %m");
}

static void begin(const char *key, bool is_list) {
  start_value(key);
  if (json) putchar(is_list ? '[' : '{');
  levels[++depth] = (struct level){.is_list = is_list, .is_empty = true, .is_item = !key};
}

void begin_record(const char *key) { begin(key, false); }
void begin_list(const char *key) { begin(key, true); }

void end(void) {
  struct level ended = levels[depth--];
  if (json && !ended.is_empty) printf("\n%*s", 2 * depth + 2, "");
  if (json) putchar(ended.is_list ? ']' : '}');
  if (!json && ended.is_empty) fputs(" none", stdout);
}

static void start_scalar(const char *key) {
  start_value(key);
  if (!json) putchar(' ');
}

void put_text(const char *key, const char *format, ...) {
  char text[2048];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  start_scalar(key);
  if (json)
    cli_json_string(text);
  else
    fputs(text, stdout);
}

void put_number(const char *key, uint64_t number) {
  start_scalar(key);
  printf("%" PRIu64, number);
}

void put_flag(const char *key, bool flag) {
  start_scalar(key);
  fputs(json ? (flag ? "true" : "false") : (flag ? "yes" : "no"), stdout);
}

void put_nothing(const char *key, const char *word) {
  start_scalar(key);
  fputs(json ? "null" : word, stdout);
}
