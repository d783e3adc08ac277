// How threads move elements: several at a time, and half types in pairs.

template <class S, int N> struct alignas(N * sizeof(S)) Pack {
  S at[N];
  __device__ auto wide(int lane) const { return widen(at[lane]); }
  template <class... T> INLINE Pack of(T... lanes) { return {{narrow<S>(lanes)...}}; }
};

// The nearest value of S, in the same lane.
template <class S, class T> __device__ __forceinline__ T rounded(T a) { return widen(narrow<S>(a)); }

#if __CUDA_ARCH__ >= 800
INLINE unsigned bf16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <> __device__ __forceinline__ float rounded<bf16>(float a) { return __uint_as_float(bf16_pair(0, a)); }

template <int N> struct alignas(2 * N) Pairs {
  unsigned at[N / 2];
  __device__ float wide(int lane) const { return __uint_as_float(lane % 2 ? at[lane / 2] & 0xffff0000 : at[lane / 2] << 16); }
};
#define PACK_IN_PAIRS(N) \
  template <> struct Pack<bf16, N> : Pairs<N> { \
    template <class... T> INLINE Pack of(T... given) { \
      const float lanes[] = {given...}; \
      Pack pack; \
      _Pragma("unroll") for (int pair = 0; pair < N / 2; pair++) pack.at[pair] = bf16_pair(lanes[2 * pair], lanes[2 * pair + 1]); \
      return pack; \
    } \
  };
PACK_IN_PAIRS(2) PACK_IN_PAIRS(4) PACK_IN_PAIRS(8)
#endif

INLINE unsigned in_shared(const void *address) { return __cvta_generic_to_shared(address); }

// Waits for the end of a shared-memory barrier's phase of this parity.
INLINE void await_barrier(u64 *barrier, unsigned parity) {
#if __CUDA_ARCH__ >= 900
  for (unsigned done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(in_shared(barrier)), "r"(parity) : "memory");
#endif
}
