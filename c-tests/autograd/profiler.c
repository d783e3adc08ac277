/* A stand-in for a profiler, which NVTX loads from NVTX_INJECTION64_PATH. It notes each range. */
#include <stdio.h>
#include <string.h>

/* The numbers and layout of NVTX 3's interface for tools. */
enum { CALLBACKS_TABLE = 1, CORE_MODULE = 1, PUSH_ASCII = 9, POP = 11 };
typedef void (*function)(void);
typedef struct {
  size_t struct_size;
  int (*functions_of)(int module, function ***slots, unsigned *count);
} callbacks;

static char ranges[256];

char *profiler_ranges(void) { return ranges; }

static int note(const char *mark, const char *name) {
  size_t length = strlen(ranges);
  snprintf(ranges + length, sizeof ranges - length, "%s%s", mark, name);
  return 0;
}

static int push(const char *name) { return note("[", name); }
static int pop(void) { return note("]", ""); }

int InitializeInjectionNvtx2(const callbacks *(*table)(unsigned)) {
  function **slots;
  unsigned count;
  if (!table(CALLBACKS_TABLE)->functions_of(CORE_MODULE, &slots, &count)) return 0;
  *slots[PUSH_ASCII] = (function)push, *slots[POP] = (function)pop;
  return 1;
}
