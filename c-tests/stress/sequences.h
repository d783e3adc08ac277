/* What the actions of the random call sequences share. */
#ifndef GPURDMA_TESTS_SEQUENCES_H
#define GPURDMA_TESTS_SEQUENCES_H

#include "leaks.h"

/* clang-format off */
#define EACH_KIND(X) \
  X(CONTEXT, context) X(STREAM, stream) X(EXCHANGE, exchange) X(SCOPE, scope) X(TENSOR, tensor) \
  X(NIC, nic) X(DOMAIN, domain) X(REGION, region) X(CQ, cq) X(SRQ, srq) X(QP, qp) \
  X(GROUP, group) X(REQUEST, request) X(WINDOW, window)
/* clang-format on */

#define ENUMERATOR(NAME, name) NAME,
typedef enum { EACH_KIND(ENUMERATOR) KINDS } kind;

enum { SLOTS = 4, PATIENCE_MS = 60000 };

extern _Atomic(void *) slots[KINDS][SLOTS];
extern _Thread_local uint64_t random_state;

static inline size_t below(size_t bound) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 33) % bound;
}

static inline _Atomic(void *) *some_slot(kind of) {
  return &slots[of][of == NIC || of == DOMAIN ? 0 : below(SLOTS)];
}

/* A handle that another thread may be destroying, or null. */
static inline void *any(kind of) { return *some_slot(of); }

/* If `status` is success, `*made` takes the place of a handle, which is destroyed. Returns `status`. */
gpurdma_status put(kind of, gpurdma_status status, void *const *made);

/* Calls a function whose last parameter is a new handle, and puts that. */
#define MAKE(of, function, ...) \
  ({ \
    void *made_; \
    put(of, function(__VA_ARGS__, (void *)&made_), &made_); \
  })

typedef struct {
  const char *name;
  gpurdma_status (*run)(void);
} action;

#define ACTION(function) \
  { #function, function }

/* Each ends with {0}. */
extern const action memory_actions[], tensor_actions[], network_actions[];

#endif
