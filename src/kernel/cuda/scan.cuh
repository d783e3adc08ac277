// A TEAM of neighbouring threads walks each line. Every sum is the last one of the part before it plus a sum within
// its own part, so that sums of positive terms never fall.
extern "C" __global__ __launch_bounds__(256) void gpurdma_kernel(const T *from, T *to, i64 lines, i64 length, i64 inner) {
  constexpr int AHEAD = 8;
  const i64 line = (blockIdx.x * 256ll + threadIdx.x) / TEAM, start = line / inner * inner * length + line % inner;
  const int lane = threadIdx.x % TEAM;
  follow_previous_launch();
  if (line >= lines) return;
  T carried = 0;
  for (i64 first = 0; first < length; first += AHEAD * TEAM) {
    T terms[AHEAD], before = 0;
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) terms[turn] = from[start + min(first + turn * TEAM + lane, length - 1) * inner];
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) {
      T sum = terms[turn];
#pragma unroll
      for (int half = 1; half < TEAM; half *= 2) {
        const T earlier = __shfl_sync(~0u, sum, (lane & -2 * half) + half - 1);
        if (lane & half) sum = plus(earlier, sum);
      }
      sum = plus(before, sum);
      const i64 at = first + turn * TEAM + lane;
      if (at < length) to[start + at * inner] = plus(carried, sum);
      before = TEAM > 1 ? __shfl_sync(~0u, sum, TEAM - 1) : sum;
    }
    carried = plus(carried, before);
  }
}
