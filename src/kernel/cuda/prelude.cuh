// What generated kernels share. NVRTC has no headers, so the half types are bits and inline PTX.

typedef long long i64;
typedef unsigned long long u64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct mask { unsigned char byte; };
#define INLINE static __device__ __forceinline__

template <class S, int N> struct alignas(N * sizeof(S)) Pack { S at[N]; };

// A warp's single words may straddle two lines of the L2 cache, and it is quicker to ask for both whole.
template <class P> INLINE P fetch(const P *from) {
#if __CUDA_ARCH__ >= 750
  if constexpr (sizeof(P) == 4) {
    unsigned word;
    P pack;
    asm volatile("ld.global.L2::128B.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
    memcpy(&pack, &word, sizeof pack);
    return pack;
  }
#endif
  return *from;
}

INLINE float widen(float a) { return a; }
INLINE double widen(double a) { return a; }
INLINE i64 widen(i64 a) { return a; }
INLINE i64 widen(int a) { return a; }
INLINE i64 widen(unsigned char a) { return a; }
INLINE float widen(mask a) { return a.byte != 0; }
INLINE float widen(bf16 a) { return __uint_as_float((unsigned)a.bits << 16); }
INLINE float widen(f16 a) { float wide; asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(a.bits)); return wide; }

template <class S, class T> __device__ __forceinline__ S narrow(T a) { return (S)a; }
template <> __device__ __forceinline__ mask narrow(float a) { return {a != 0}; }
template <> __device__ __forceinline__ f16 narrow(float a) { f16 half; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(a)); return half; }
template <> __device__ __forceinline__ bf16 narrow(float a) {
#if __CUDA_ARCH__ >= 800
  // The form for two is several times as fast as that for one.
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(a));
  return {(unsigned short)pair};
#else
  unsigned bits = __float_as_uint(a);
  return {(unsigned short)(a != a ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

// Integers wrap.
template <class T> INLINE T plus(T a, T b) { return a + b; }
template <class T> INLINE T minus(T a, T b) { return a - b; }
template <class T> INLINE T times(T a, T b) { return a * b; }
template <class T> INLINE T negated(T a) { return -a; }
template <class T> INLINE T magnitude(T a) { return fabs(a); }
INLINE i64 plus(i64 a, i64 b) { return (u64)a + (u64)b; }
INLINE i64 minus(i64 a, i64 b) { return (u64)a - (u64)b; }
INLINE i64 times(i64 a, i64 b) { return (u64)a * (u64)b; }
INLINE i64 negated(i64 a) { return 0 - (u64)a; }
INLINE i64 magnitude(i64 a) { return a < 0 ? negated(a) : a; }
// A NaN wins.
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

// CUDA's own division and square root branch to a slow path, which keeps a thread's elements from
// overlapping and repeats the work for a broadcast divisor. These correct an estimate once instead.
INLINE float reciprocal(float a) { float r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a)); return r; }
INLINE float inverse_root(float a) { float r; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a)); return r; }
INLINE double reciprocal(double a) {
  double rough;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(rough) : "d"(a));
  const double error = fma(-a, rough, 1.0), r = fma(fma(error, error, error), rough, rough);
  return r == r ? r : rough;
}
template <class T> INLINE T quotient(T a, T b) {
  const T large = sizeof(T) == 4 ? 0x1p125 : 0x1p1021, lift = sizeof(T) == 4 ? 0x1p24 : 0x1p54;
  const T scale = fabs(b) > large ? T(0.125) : fabs(b) < 1 / large ? lift : T(1);
  a *= scale, b *= scale;
  const T r = reciprocal(b), rough = a * r, corrected = fma(fma(-b, rough, a), r, rough);
  return fabs(corrected) > 0 ? corrected : rough;
}
INLINE double root(double a) { return sqrt(a); }
INLINE float root(float a) {
  const bool small = a < 0x1p-80f;
  const float lifted = small ? a * 0x1p64f : a, r = inverse_root(lifted), rough = lifted * r;
  const float corrected = fma(fma(-rough, rough, lifted), r * 0.5f, rough);
  return a < 0 || corrected > 0 ? corrected * (small ? 0x1p-32f : 1.f) : a;
}

INLINE i64 random_bits(i64 seed, i64 number, i64 bits) {
  u64 z = (u64)seed + ((u64)number + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return (z ^ z >> 31) >> (64 - bits);
}

template <class T> INLINE T highest() { return sizeof(T) == 8 && T(0.5) == 0 ? T(0x7fffffffffffffffll) : T(__int_as_float(0x7f800000)); }
struct Sum {
  template <class T> INLINE T start() { return 0; }
  template <class T> INLINE T of(T a, T b) { return plus(a, b); }
};
struct Max {
  template <class T> INLINE T start() { return -highest<T>() - 1; }
  template <class T> INLINE T of(T a, T b) { return maximum(a, b); }
};
struct Min {
  template <class T> INLINE T start() { return highest<T>(); }
  template <class T> INLINE T of(T a, T b) { return minimum(a, b); }
};

// Over each group of LANES neighbouring threads.
template <class R, int LANES, class T> INLINE T across_lanes(T a) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) a = R::of(a, __shfl_xor_sync(~0u, a, distance));
  return a;
}

// A kernel's blocks may be placed before the launch ahead of it has ended. This precedes any use of memory.
INLINE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}
