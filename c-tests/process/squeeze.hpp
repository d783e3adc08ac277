// Runs calls with little address space to spare.
#ifndef GPURDMA_TESTS_PROCESS_SQUEEZE_HPP
#define GPURDMA_TESTS_PROCESS_SQUEEZE_HPP

#include <sys/wait.h>

#include <thread>
#include <utility>

#include "limit.hpp"
#ifdef WITH_THIEF
#include "thief.hpp"
#endif

constexpr size_t many = 60000;
inline gpurdma_context *context;
inline gpurdma_scope *s;

#define OP(name, ...) gpurdma_op_##name(s, __VA_ARGS__)

inline gpurdma_status status_of(gpurdma_tensor *made) { return made ? GPURDMA_OK : gpurdma_last_status(); }

template <class Call>
gpurdma_status with_room(size_t bytes, Call &&call) {
  Limit limit(RLIMIT_AS, status_bytes("VmSize") + bytes);
  return call();
}

// Uses up the free blocks that earlier work has left in the heap.
inline gpurdma_status drain() {
  for (size_t bytes = 1 << 20; bytes >= 1024; bytes /= 4)
    while (void *volatile block = malloc(bytes)) (void)block;
  return GPURDMA_OK;
}

// Gives `call` more and more room until it succeeds, which it must not at first. With a thief, it gives it
// more and more allocations before all memory is gone.
template <class Call>
void squeeze(int line, Call call) {
#ifdef WITH_THIEF
  for (long count = 0; gpurdma_status status = robbed_after(count, call); count += 1 + count)
    if (status != GPURDMA_ERROR_OUT_OF_MEMORY || count > 1L << 32)
      FAIL("line %d, after %ld allocations: %s", line, count, gpurdma_last_error());
#else
  // Measuring allocates, which after the drain could give the thread a whole new heap.
  size_t room = 1 << 20, size = status_bytes("VmSize");
  gpurdma_status status = (Limit(RLIMIT_AS, size), drain(), Limit(RLIMIT_AS, size + room), call());
  if (!status) FAIL("line %d needs no room", line);
  for (; status; status = with_room(room += room / 2, call))
    if (status != GPURDMA_ERROR_OUT_OF_MEMORY || room > size_t(16) << 30)
      FAIL("line %d, with %zu bytes: %s", line, room, gpurdma_last_error());
#endif
}
#define SQUEEZE(call) squeeze(__LINE__, [&] { return call; })

// The same for a series of calls, which goes on from the one that was refused.
#define SQUEEZE_EACH(count, call) \
  squeeze(__LINE__, [&, at = size_t(0)]() mutable { \
    for (; at < (count); at++) \
      if (gpurdma_status status = (call)) return status; \
    return GPURDMA_OK; \
  })

// Raises the limit itself in small steps, so that each library which `call` loads finds little room left.
template <class Call>
void creep(int line, Call call) {
  const size_t start = status_bytes("VmSize");
  gpurdma_status status;
  for (size_t room = 0; (status = (Limit(RLIMIT_AS, start + room), call())); room += 4 << 20)
    if (status != GPURDMA_ERROR_OUT_OF_MEMORY || room > size_t(16) << 30)
      FAIL("line %d, with %zu bytes: %s", line, room, gpurdma_last_error());
}
#define CREEP(call) creep(__LINE__, [&] { return call; })

// Runs `call` with only `bytes` left in the heap, and none outside it. The limit is in turn reached and
// far exceeded, in which case even unmapping makes no room.
template <class Call>
gpurdma_status with_heap(size_t bytes, Call &&call) {
  static bool is_exceeded;
  void *volatile left = malloc(bytes), *taken = nullptr;
  Limit limit(RLIMIT_AS, (is_exceeded = !is_exceeded) ? 0 : status_bytes("VmSize"));
  for (size_t size = 1 << 24; size >= 16; size = size > 2048 ? size / 2 : size - 16)
    while (void *block = malloc(size)) *static_cast<void **>(block) = std::exchange(taken, block);
  free(left);
  gpurdma_status status = call();
  while (taken) free(std::exchange(taken, *static_cast<void **>(taken)));
  return status;
}

// In two children, whose heaps have no free memory from earlier cases. The first thread's heap grows in
// another way than the others' do.
template <class Body>
void on_both_kinds_of_thread(Body body) {
  pid_t children[2];
  for (bool is_first : {false, true})
    if (!(children[is_first] = fork())) {
      is_first ? body() : std::thread(body).join();
      _exit(0);
    }
  for (pid_t child : children) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
}

inline void open_scope() {
  OK(gpurdma_context_create(nullptr, &context));
  OK(gpurdma_scope_create_unmanaged(context, &s));
}

#define HEAP_CASE(name) \
  static void name##_body(); \
  static void name() { \
    on_both_kinds_of_thread([] { open_scope(), name##_body(); }); \
  } \
  static void name##_body()

#endif
