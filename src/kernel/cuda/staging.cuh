// Runs of memory pass through shared memory in pieces of 16 bytes. A run lies there as far into its first
// piece as it does in memory, so threads can take its elements in any pattern whatever its alignment.

// Whether one thread can have a whole run moved. Otherwise each thread moves its pieces.
#define HAS_BULK_COPIES (__CUDA_ARCH__ >= 900)

// Some GPUs emulate copies to a cluster's memory, but older compilers know no others.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif

template <bool ALIGNED> INLINE int lead(const void *run) { return ALIGNED ? 0 : (unsigned)(u64)run % 16; }

INLINE bool is_fetcher() { return !HAS_BULK_COPIES || threadIdx.x == 0; }

// `arrivals` count the bytes of each stage's tile.
template <int STAGES> INLINE void open_stages(u64 *arrivals) {
#if HAS_BULK_COPIES
  if (!is_fetcher()) return;
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++)
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(in_shared(arrivals + stage)) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

template <int THREADS, int ROOM, bool ALIGNED, class S>
INLINE void start_fetch(char *room, const S *run, int count, u64 *arrival) {
  const int skipped = lead<ALIGNED>(run), end = skipped + count * sizeof(S), whole = end & ~15;
  const char *from = (const char *)run - skipped;
  const unsigned to = in_shared(room);
#if HAS_BULK_COPIES
  if (whole > 0)
    asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;"
                 "cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(to), "l"(from), "r"(whole), "r"(in_shared(arrival)) : "memory");
#else
  const int own = threadIdx.x * 16;
#pragma unroll
  for (int at = 0; at < ROOM; at += THREADS * 16)
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                 :: "r"(to + own + at), "l"(from + own + at), "r"(at), "r"(whole - own) : "memory");
#endif
  // Nothing past the run's end is read.
  if (threadIdx.x == 0 && whole < end)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to + whole), "l"(from + whole), "r"(end - whole) : "memory");
}

INLINE void end_of_tile_fetches(u64 *arrival) {
  asm volatile("cp.async.commit_group;" ::: "memory");
#if HAS_BULK_COPIES
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(in_shared(arrival)) : "memory");
#endif
}

// Afterwards every thread has finished with the tile before, whose results can leave, and the room for this
// one's results is free.
INLINE void change_tiles() {
#if HAS_BULK_COPIES
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  if (is_fetcher()) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
  __syncthreads();
}

// The same once the tile is there. It is the stage's tile of number `round`.
template <int LATER_TILES> INLINE void await_tile(u64 *arrival, unsigned round) {
  if (is_fetcher()) {
    asm volatile("cp.async.wait_group %0;" :: "n"(LATER_TILES) : "memory");
#if HAS_BULK_COPIES
    await_barrier(arrival, round & 1);
#endif
  }
  change_tiles();
}

template <int THREADS, int ROOM, bool ALIGNED, class S> INLINE void write_run(const char *from, S *run, int count) {
  const int skipped = lead<ALIGNED>(run), end = skipped + count * sizeof(S), whole = end & ~15;
  char *to = (char *)run - skipped;
#if HAS_BULK_COPIES
  const int first = skipped > 0 ? 16 : 0;
  if (is_fetcher() && first < whole)
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                 :: "l"(to + first), "r"(in_shared(from + first)), "r"(whole - first) : "memory");
#else
  const int own = threadIdx.x * 16;
#pragma unroll
  for (int at = 0; at < ROOM; at += THREADS * 16)
    if ((at > 0 || own >= skipped) && own + at < whole)
      *(Pack<unsigned, 4> *)(to + own + at) = *(const Pack<unsigned, 4> *)(from + own + at);
#endif
  // The first and the last piece may be shared with a neighbour, so they go element by element.
  const unsigned byte = (THREADS - 1 - threadIdx.x) * sizeof(S);
  if (byte < 32) {
    const int at = byte < 16 ? byte : whole + byte - 16;
    if (at >= skipped && at < end && (byte >= 16 || skipped > 0)) *(S *)(to + at) = *(const S *)(from + at);
  }
}

// Before the block ends, or uses its shared memory for anything else.
INLINE void await_writes() {
#if HAS_BULK_COPIES
  if (is_fetcher()) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
#endif
}
