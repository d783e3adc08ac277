template <class E> struct alignas(COLUMNS * sizeof(E)) Columns { E at[COLUMNS]; };

// A thread walks some COLUMNS of a CHUNK of rows, in the order of their keys. Without `order`, they lie in it.
extern "C" __global__ __launch_bounds__(256) void gpurdma_kernel(
    const i64 *keys, const i64 *order, const S *values, D *result, i64 *open_keys, T *open_values, i64 count, i64 width) {
  constexpr int AHEAD = 8;
  const i64 own = (blockIdx.x * 256ll + threadIdx.x) * COLUMNS, chunk = own / width, column = own - chunk * width;
  const i64 first = chunk * CHUNK;
  follow_previous_launch();
  if (first >= count) return;
  const int length = min(count - first, (i64)CHUNK);
  const auto finish = [&](i64 key, Columns<T> totals) {
    if (key < 0) return;
    Columns<D> *to = (Columns<D> *)(result + key * width + column), row;
    if (ADDS && HAS_BASE) row = *to;
#pragma unroll
    for (int lane = 0; lane < COLUMNS; lane++)
      row.at[lane] = narrow<D>(ADDS && HAS_BASE ? plus(widen(row.at[lane]), totals.at[lane]) : totals.at[lane]);
    *to = row;
  };
  // Another chunk may have the same key.
  const auto hand_on = [&](int side, i64 key, Columns<T> totals) {
    if (column == 0) open_keys[2 * chunk + side] = key;
    *(Columns<T> *)(open_values + (2 * chunk + side) * width + column) = totals;
  };
  const i64 first_key = keys[first];
  const bool is_last_launch = count <= CHUNK;
  i64 key = first_key;
  Columns<T> totals = {};
#pragma unroll 1
  for (int start = 0; start < length; start += AHEAD) {
    i64 next[AHEAD];
    Columns<S> terms[AHEAD];
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) {
      const i64 at = first + min(start + turn, length - 1);
      next[turn] = keys[at], terms[turn] = *(const Columns<S> *)(values + (order ? order[at] : at) * width + column);
    }
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) {
      if (start + turn >= length) break;
      if (next[turn] != key) {
        if (key == first_key && !is_last_launch) hand_on(0, key, totals);
        else finish(key, totals);
        key = next[turn], totals = {};
      }
#pragma unroll
      for (int lane = 0; lane < COLUMNS; lane++) {
        const T term = widen(terms[turn].at[lane]);
        totals.at[lane] = ADDS ? plus(totals.at[lane], term) : term;
      }
    }
  }
  if (is_last_launch) return finish(key, totals);
  if (key == first_key) hand_on(0, key, {});
  hand_on(1, key, totals);
}
