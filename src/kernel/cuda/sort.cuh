// No two entries of a row are equal, since their positions differ. That makes the order stable.
struct alignas(16) Entry { u64 key; i64 position; };
INLINE bool precedes(Entry a, Entry b) { return a.key < b.key || a.key == b.key && a.position < b.position; }

// Ordered as the numbers are, with NaN last and both zeros alike.
INLINE u64 key_of(i64 a) { return a ^ 1ull << 63; }
INLINE u64 key_of(double a) {
  const i64 bits = __double_as_longlong(a == 0 ? 0.0 : a);
  return a != a ? ~0ull : bits ^ (bits >> 63 | 1ull << 63);
}
INLINE u64 key_of(float a) { return key_of((double)a); }

// Afterwards the `wanted` first of each `piece` elements of a row are in order: in `next`, or in the results if that is all of it.
extern "C" __global__ __launch_bounds__(256) void gpurdma_kernel(
    const S *from, i64 *positions, S *sorted, const Entry *earlier, Entry *next, i64 rows, i64 length, i64 piece, i64 descending,
    i64 wanted) {
  const auto put = [&](i64 row, i64 place, Entry entry) {
    const i64 at = row * length + place;
    if (piece < length) next[at] = entry;
    else positions[at] = entry.position, sorted[at] = from[row * length + entry.position];
  };
  follow_previous_launch();
  if constexpr (MERGES) {
    // An entry's place is the number of those in all parts of its piece that precede it. The searches overlap.
    const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x, row = at / length, part = piece / WAYS;
    if (row >= rows || (at - row * length & part - 1) >= wanted) return;
    const i64 known = min(part, wanted), start = (at - row * length) & -piece;
    const Entry own = earlier[at], *parts = earlier + row * length + start;
    i64 counts[WAYS] = {}, place = start;
    for (i64 step = 1ll << 63 - __clzll(known); step > 0; step /= 2) {
      Entry probes[WAYS];
#pragma unroll
      for (int way = 0; way < WAYS; way++) {
        const i64 count = counts[way] + step, probe = way * part + count - 1;
        probes[way] = *(count <= known && start + probe < length ? parts + probe : earlier + at);
      }
#pragma unroll
      for (int way = 0; way < WAYS; way++)
        if (precedes(probes[way], own)) counts[way] += step, place += step;
    }
    if (place - start < wanted) put(row, place, own);
  } else {
    // A bitonic network. Pieces are filled up with entries that stay last.
    __shared__ Entry entries[ROOM];
    const i64 padded = (length + piece - 1) & -piece;
    for (int own = threadIdx.x; own < ROOM; own += ROOM / 2) {
      const i64 at = (i64)blockIdx.x * ROOM + own, row = at / padded, place = at - row * padded;
      entries[own] = {row < rows && place < length ? key_of(widen(from[row * length + place])) ^ -descending : ~0ull, place};
    }
    for (int size = 2; size <= piece; size *= 2)
      for (int distance = size / 2; distance > 0; distance /= 2) {
        const int low = 2 * threadIdx.x - (threadIdx.x & distance - 1), high = 2 * distance == size ? low ^ size - 1 : low + distance;
        __syncthreads();
        const Entry first = entries[low], second = entries[high];
        if (precedes(second, first)) entries[low] = second, entries[high] = first;
      }
    __syncthreads();
    for (int own = threadIdx.x; own < ROOM; own += ROOM / 2) {
      const i64 at = (i64)blockIdx.x * ROOM + own, row = at / padded, place = at - row * padded;
      if (row < rows && place < length) put(row, place, entries[own]);
    }
  }
}
