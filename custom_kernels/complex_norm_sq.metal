// z [rows, 2n] holds interleaved real and imaginary parts.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(z_shape[0]) * (z_shape[1] / 2) - first;
const int count = left < TILE ? int(left) : TILE;
const auto pairs = z + 2 * first;

SIMD_LOOP
for (int i = thread_position_in_threadgroup.x; i < count; i += THREADS) {
  const float re = pairs[2 * i], im = pairs[2 * i + 1];
  out[first + i] = re * re + im * im;
}
