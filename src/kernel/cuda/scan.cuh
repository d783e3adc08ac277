// A TEAM of neighbouring threads walks each line, or the TEAMS of a block do in turns. Every sum is the last one of the
// part before it plus a sum within its own part, so that sums of positive terms never fall.
extern "C" __global__ __launch_bounds__(THREADS) void gpurdma_kernel(const T *from, T *to, i64 lines, i64 length, i64 inner) {
  constexpr int AHEAD = 8;
  const i64 line = ((i64)blockIdx.x * THREADS + threadIdx.x) / (TEAM * TEAMS), start = line / inner * inner * length + line % inner;
  const int lane = threadIdx.x % TEAM, team = threadIdx.x / TEAM % TEAMS;
  follow_previous_launch();
  if (line >= lines) return;
  T carried = 0;
  for (i64 first = 0; first < length; first += AHEAD * TEAM * TEAMS) {
    const i64 own = first + team * AHEAD * TEAM + lane;
    T sums[AHEAD], total = 0, before = 0;
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) sums[turn] = from[start + min(own + turn * TEAM, length - 1) * inner];
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) {
      T sum = sums[turn];
#pragma unroll
      for (int half = 1; half < TEAM; half *= 2) {
        const T lower = __shfl_sync(~0u, sum, (lane & -2 * half) + half - 1);
        if (lane & half) sum = plus(lower, sum);
      }
      sums[turn] = plus(total, sum);
      total = TEAM > 1 ? __shfl_sync(~0u, sums[turn], TEAM - 1) : sums[turn];
    }
    if constexpr (TEAMS > 1) {
      __shared__ T totals[TEAMS];
      if (lane == 0) totals[team] = total;
      __syncthreads();
      total = 0;
#pragma unroll
      for (int other = 0; other < TEAMS; other++) {
        if (other == team) before = total;
        total = plus(total, totals[other]);
      }
      __syncthreads();
    }
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++)
      if (own + turn * TEAM < length) to[start + (own + turn * TEAM) * inner] = plus(carried, plus(before, sums[turn]));
    carried = plus(carried, total);
  }
}
