// z [rows, 2n] holds interleaved real and imaginary parts. Its gradient, given that of their squared
// magnitudes; or with ROOT, given the magnitudes and their gradient.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(z_shape[0]) * (z_shape[1] / 2) - first;
const int count = left < TILE ? int(left) : TILE;

SIMD_LOOP
for (int i = thread_position_in_threadgroup.x; i < count; i += THREADS) {
  const size_t at = first + i;
  const float size = ROOT ? sizes[at] : 0.5f, divisor = size == 0.0f ? 1.0f : size;
  dz[2 * at] = cotangent[at] * (z[2 * at] / divisor);
  dz[2 * at + 1] = cotangent[at] * (z[2 * at + 1] / divisor);
}
