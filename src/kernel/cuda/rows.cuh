// Reductions whose result every thread of a row gets. ROW has the bits of a thread's number that tell the
// threads of one row apart. A row may span the BLOCKS of a cluster.

static constexpr __device__ int count_bits(unsigned bits) { return bits ? (bits & 1) + count_bits(bits >> 1) : 0; }
static constexpr __device__ unsigned lowest_bits(unsigned bits, int reach) {
  return bits && reach > 1 ? bits & -bits | lowest_bits(bits & bits - 1, (reach + 1) / 2) : 0;
}

// The bits of `number` that BITS picks, moved together.
template <unsigned BITS> INLINE unsigned picked(unsigned number) {
  if constexpr (BITS == 0) {
    return 0;
  } else {
    constexpr unsigned lowest = BITS & -BITS, run = BITS & ~(BITS + lowest);
    return (number & run) / lowest + (picked<BITS - run>(number) << count_bits(run));
  }
}

// Each step gives both partners the same bits, so all lanes end with the same.
template <class R, unsigned LANES, class T> INLINE T across_row_lanes(T a) {
#pragma unroll
  for (unsigned distance = 16; distance > 0; distance /= 2)
    if (LANES & distance) a = R::of(a, __shfl_xor_sync(~0u, a, distance));
  return a;
}

template <unsigned ROW, int THREADS, int BLOCKS> struct Rows {
  static constexpr unsigned LANE_BITS = ROW & 31, WARP_BITS = ROW & ~31u;
  static constexpr int LANES = 1 << count_bits(LANE_BITS), WARPS = 1 << count_bits(WARP_BITS), PARTS = WARPS * BLOCKS;

  template <class T> INLINE T *own_parts(T *parts) { return parts + picked<THREADS - 1 & ~ROW>(threadIdx.x) * PARTS; }

  // Hands the warp's result to all blocks of the row.
  template <class T> INLINE void offer(T a, T *parts, u64 *barrier) {
    const unsigned lane = picked<LANE_BITS>(threadIdx.x);
    T *own = own_parts(parts) + blockIdx.x % BLOCKS * WARPS + picked<WARP_BITS>(threadIdx.x);
    if constexpr (BLOCKS == 1) {
      if (lane == 0) *own = a;
    } else {
#pragma unroll
      for (unsigned first = 0; first < BLOCKS; first += LANES) {
        if (first + lane >= BLOCKS) continue;
        unsigned place, signal;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(place) : "r"(in_shared(own)), "r"(first + lane));
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(signal) : "r"(in_shared(barrier)), "r"(first + lane));
        u64 bits = 0;
        memcpy(&bits, &a, sizeof a);
        if constexpr (sizeof a == 4)
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                       :: "r"(place), "r"((unsigned)bits), "r"(signal) : "memory");
        else
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                       :: "r"(place), "l"(bits), "r"(signal) : "memory");
      }
    }
  }

  // Waits for all offers, which are `bytes` together. A cluster's own barrier would also wait for stores to memory.
  INLINE void wait(u64 *barrier, unsigned bytes, unsigned parity) {
    if constexpr (BLOCKS == 1) {
      __syncthreads();
    } else {
      if (threadIdx.x == 0)
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(in_shared(barrier)), "r"(bytes) : "memory");
      await_barrier(barrier, parity);
    }
  }

  template <class R, class T> INLINE T total(T *parts) {
    constexpr unsigned helpers = PARTS > 8 ? lowest_bits(LANE_BITS, PARTS) : 0;
    constexpr int step = 1 << count_bits(helpers);
    const unsigned lane = picked<helpers>(threadIdx.x);
    const T *own = own_parts(parts) + lane;
    T sum = step <= PARTS || lane < PARTS ? *own : R::template start<T>();
#pragma unroll
    for (int part = step; part < PARTS; part += step)
      if (part + step <= PARTS || part + lane < PARTS) sum = R::of(sum, own[part]);
    return across_row_lanes<R, helpers>(sum);
  }

  // No block may be offered anything before its barriers are there.
  INLINE void open(u64 *barriers, unsigned count) {
    if constexpr (BLOCKS > 1) {
      if (threadIdx.x < count)
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                     :: "r"(in_shared(barriers + threadIdx.x)) : "memory");
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }
  }
};
