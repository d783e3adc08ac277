// What generated kernels share. NVRTC has no headers, so the half types are bits and inline PTX.

typedef long long i64;
typedef unsigned long long u64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct mask { unsigned char byte; };
#define INLINE static __device__ __forceinline__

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

template <class T> INLINE T left_over(T a, T b) { return fmod(a, b); }
INLINE i64 left_over(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class T> INLINE T modulo(T a, T b) {
  const T left = left_over(a, b);
  return left != 0 && (left < 0) != (b < 0) ? left + b : left;
}

// How far `number` lies from `origin`, held to what compares rightly with any distance within a tile.
INLINE int relative(i64 number, i64 origin) { return min(max(number, origin - (1 << 30)), origin + (1 << 30)) - origin; }

INLINE i64 integer_power(i64 base, i64 exponent) {
  i64 power = exponent >= 0 || base == 1 || base == -1;
  for (u64 bits = magnitude(exponent); bits; bits >>= 1, base = times(base, base))
    if (bits & 1) power = times(power, base);
  return power;
}

// As RoundToOdd in dtype.rs.
INLINE u64 with_sticky_bit(u64 bits, int dropped) {
  const u64 low = (1ull << dropped) - 1;
  return (bits | ((bits & low) + low)) & ~low;
}
INLINE float round_to_odd(float a) { return __uint_as_float(with_sticky_bit(__float_as_uint(a), 8)); }
INLINE double round_to_odd(double a) { return __longlong_as_double(with_sticky_bit(__double_as_longlong(a), 37)); }
INLINE i64 round_to_odd(i64 a) { return with_sticky_bit(a, max(48 - __clzll(magnitude(a)), 0)); }

// As unit_scale in cpu/math/scaling.rs. It takes the word that holds the exponent, whose bits are `MASK`.
template <int MASK> INLINE int inverse_binade(int word) {
  constexpr int unit = MASK & -MASK;
  return MASK - unit - min(max(word & MASK, unit), MASK - 2 * unit);
}
INLINE float unit_scale(float a) { return __int_as_float(inverse_binade<0x7f800000>(__float_as_int(a))); }
INLINE double unit_scale(double a) { return __hiloint2double(inverse_binade<0x7ff00000>(__double2hiint(a)), 0); }

// Functions that level off are computed from their distance to the level, which keeps the tails accurate.
// The compiler shares these helpers between a function and its slope. Coefficients go highest power first.
template <class T, class... Rest> INLINE T polynomial(T x, T sum, Rest... rest) {
  ((sum = fma(sum, x, rest)), ...);
  return sum;
}
// exp(rate * a) in half the instructions. It is off by about as many units as the exponent is large.
INLINE float quick_exp(float a, double rate) {
  float power;
  asm("ex2.approx.f32 %0, %1;" : "=f"(power) : "f"(a * float(rate * 1.4426950408889634)));
  return power;
}
INLINE double quick_exp(double a, double rate) { return exp(a * rate); }

// sigmoid(-|a|).
template <class T> INLINE T sigmoid_tail(T a) {
  const T small = exp(-fabs(a)), total = 1 + small, r = reciprocal(total), rough = small * r;
  return fma(fma(-total, rough, small), r, rough);
}
// 1 - |tanh(a)|.
template <class T> INLINE T tanh_tail(T a) {
  const T small = quick_exp(fabs(a), -2);
  return small * reciprocal(fma(small, T(0.5), T(0.5)));
}
// (tanh(x) / x - 1) / x^2, for |x| <= 5/8.
INLINE float tanh_series(float square) {
  return polynomial(square, -0.006096714f, 0.02099718f, -0.053850908f, 0.1333277f, -0.33333328f);
}
INLINE double tanh_series(double square) {
  return polynomial(square, 6.485163482793113e-06, -3.12011014257974e-05, 9.257116129556769e-05, -0.0002375906496055562,
                    0.0005896606577757043, -0.0014557754120478055, 0.0035921217511549622, -0.008863235103240878,
                    0.021869488519008305, -0.05396825396789699, 0.13333333333333042, -0.3333333333333333);
}
template <class T> INLINE T tanh_from(T a, T tail) {
  const T size = fabs(a), near = fma(size, a * a * tanh_series(a * a), size);
  return copysign(size < T(0.625) ? near : 1 - tail, a);
}

// The normal distribution's share below a point, and exp(-a^2 / 2).
template <class T> struct Normal { T below, bell; };
INLINE Normal<double> normal(double a) { return {normcdf(a), quick_exp(a * a, -0.5)}; }
INLINE Normal<float> normal(float a) {
  const float t = reciprocal(fma(fabs(a), 0.28125f, 1.f)), bell = quick_exp(a * a, -0.5);
  // A fit at Chebyshev nodes, for |a| up to 14.5.
  const float ratio = t * polynomial(t, 0.020962792f, -0.07347502f, 0.049520396f, 0.03964479f, 0.041881688f,
                                     0.09624078f, 0.10044907f, 0.1125945f, 0.11218102f);
  return {a < 0 ? ratio * bell : fma(-ratio, bell, 1.f), bell};
}
template <class T> INLINE T gelu_slope(T a) { return fma(a * T(0.3989422804014327), normal(a).bell, normal(a).below); }

template <class T> struct Point { T value, slope; };
template <class T> INLINE Point<T> gelu_tanh(T a) {
  const double linear = 1.5957691216057308, cubic = linear * 0.044715;
  // The tail is zero before the square is held.
  const T square = fmin(a * a, T(1000)), small = quick_exp(fabs(a) * fma(square, T(cubic), T(linear)), -1);
  const T most = reciprocal(1 + small), tail = small * most, sigmoid = a < 0 ? tail : most;
  return {a * sigmoid, fma(tail * most * fma(square, T(3 * cubic), T(linear)), a, sigmoid)};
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
#if __CUDA_ARCH__ >= 800
  INLINE float of(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif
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
