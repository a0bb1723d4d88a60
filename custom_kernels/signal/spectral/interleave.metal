// The elements of re and im [rows, n] in turn, as a complex array holds them.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(re_shape[0]) * re_shape[1] - first;
const int count = left < TILE ? int(left) : TILE;

GPU_UNROLL SIMD_LOOP
for (int turn = 0; turn < (THREADS == 1 ? count : TILE); turn += THREADS) {
  const int i = turn + thread_position_in_threadgroup.x;
  if (THREADS == 1 || i < count) store2(out + 2 * (first + i), float2((re + first)[i], (im + first)[i]));
}
