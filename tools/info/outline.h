/* Prints nested values, as an indented outline or as JSON. Keys are null inside lists. */
#ifndef GPURDMA_TOOLS_OUTLINE_H
#define GPURDMA_TOOLS_OUTLINE_H

#include <stdbool.h>
#include <stdint.h>

void outline_start(bool as_json);
void outline_finish(void);

void begin_record(const char *key);
void begin_list(const char *key);
void end(void);

void put_text(const char *key, const char *format, ...) __attribute__((format(printf, 2, 3)));
void put_number(const char *key, uint64_t number);
void put_flag(const char *key, bool flag);
/* JSON's null, which the outline shows as `word`. */
void put_nothing(const char *key, const char *word);

#endif
