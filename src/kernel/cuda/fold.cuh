// Combines `parts` rows of `count` partial results. Each of its blocks takes 2^`width_bits` columns.
struct Job { const void *partial; void *result; i64 count, parts, width_bits, blocks, kind; };
struct Jobs { Job at[JOBS]; };

template <class R, class T, class S> INLINE void fold_rows(const Job &job, i64 block, void *shared) {
  const int t = threadIdx.x, bits = job.width_bits, width = 1 << bits, rows = THREADS >> bits, parts = job.parts;
  const i64 column = (block << bits) + (t & width - 1);
  const T *partial = (const T *)job.partial + column;
  T total = R::template start<T>(), *totals = (T *)shared;
#pragma unroll 1
  for (int first = column < job.count ? t >> bits : parts; first < parts; first += 8 * rows) {
    T terms[8];
#pragma unroll
    for (int turn = 0; turn < 8; turn++) {
      const int part = first + turn * rows;
      terms[turn] = part < parts ? partial[part * job.count] : R::template start<T>();
    }
#pragma unroll
    for (int turn = 0; turn < 8; turn++) total = R::of(total, terms[turn]);
  }
#pragma unroll 1
  for (int half = THREADS / 2; half >= width; half /= 2) {
    if (t < 2 * half) totals[t] = total;
    __syncthreads();
    if (t < half) total = R::of(total, totals[t + half]);
  }
  if (t < width && column < job.count) ((S *)job.result)[column] = narrow<S>(total);
}

extern "C" __global__ __launch_bounds__(THREADS) void gpurdma_kernel(const __grid_constant__ Jobs jobs) {
  __shared__ i64 shared[THREADS];
  i64 block = blockIdx.x;
  int number = 0;
#pragma unroll 1
  while (block >= jobs.at[number].blocks) block -= jobs.at[number++].blocks;
  const Job job = jobs.at[number];
  follow_previous_launch();
  FOLD_EACH_KIND
}
