/* What the exchange tests share: a sample struct, device work that needs no nvcc, and stalled streams. */
#ifndef GPURDMA_TESTS_EXCHANGE_KIT_H
#define GPURDMA_TESTS_EXCHANGE_KIT_H

#include "check.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PATIENCE_MS 20000

/* Made by kit_main(), and alive in every case. */
extern gpurdma_context *context;
extern gpurdma_stream *main_stream, *other_stream; /* the context's, and one more */
extern bool on_gpu;

int kit_main(const test_case *cases, size_t count, int argc, char **argv);

typedef struct {
  int step;
  unsigned char *input;
  struct {
    double scale;
    unsigned char *both;
  } nested;
  unsigned char *output, *scratch;
} sample;

/* The buffers of a sample. */
enum { INPUT, BOTH, OUTPUT, SCRATCH };

/* With `bytes` in each buffer. The input is all 1, and `both` all 2. */
gpurdma_exchange *make_sample(size_t bytes, uint32_t flags);
sample *host_of(gpurdma_exchange *exchange);
/* Returns the image. */
const sample *lend(gpurdma_exchange *exchange, gpurdma_stream *stream, gpurdma_loan_kind kind);
gpurdma_exchange_state state_of(gpurdma_exchange *exchange);
gpurdma_counters counters(void);
gpurdma_pool_info pool_info(gpurdma_pool pool);
bool all_are(const void *memory, int byte, size_t bytes);

/* Work on device memory that the library knows nothing of, as a program's own kernel would be. */
void device_fill(gpurdma_stream *stream, void *to, int byte, size_t bytes);
void device_copy(gpurdma_stream *stream, void *to, const void *from, size_t bytes);
/* These wait for the stream. */
void device_read(gpurdma_stream *stream, void *host, const void *from, size_t bytes);
bool device_all_are(gpurdma_stream *stream, const void *memory, int byte, size_t bytes);
void *device_allocate(size_t bytes);
void device_free(void *memory);

/* Holds up a stream until resume(). One at a time. */
void stall(gpurdma_stream *stream);
void resume(void);

#ifdef __cplusplus
}
#endif

#endif
