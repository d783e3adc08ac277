/* Tells ThreadSanitizer which writes to the caller's data a test leaves unordered, as far as it can see.
 * Name only innermost copies, so that a race on the library's own state still fails. */
#ifndef GPURDMA_TESTS_RACES_H
#define GPURDMA_TESTS_RACES_H

#ifdef __cplusplus
extern "C" const char *__tsan_default_suppressions(void);
#endif
#define EXPECT_RACES(functions) \
  const char *__tsan_default_suppressions(void) { return functions; }

#define RACE_IN(function) "race:" function "\n"

/* What a card would do by DMA. Word of it comes through a second mapping, or through another process. */
#define SHM_DEVICE_ACCESS RACE_IN("shm::reach::copy_on_host") RACE_IN("shm::reach::apply_atomic")

/* The same for a peer's transfer, which the endpoint's thread copies by itself or through libfabric. */
#define PEER_ACCESS RACE_IN("copy::host::CopyBatch") RACE_IN("libfabric.so")

#endif
