// z [rows, 2n] holds interleaved real and imaginary parts. ROOT gives the magnitude, and not its square.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(z_shape[0]) * (z_shape[1] / 2) - first;
const int count = left < TILE ? int(left) : TILE;
const auto pairs = z + 2 * first;

SIMD_LOOP
for (int i = thread_position_in_threadgroup.x; i < count; i += THREADS) {
  const float re = pairs[2 * i], im = pairs[2 * i + 1], square = re * re + im * im;
  if (ROOT) {
    // A power of two brings a square that overflowed or underflowed back into range.
    constexpr float BIG = float(1L << 40) * float(1L << 40);
    const float scale = square > 1e30f ? 1.0f / BIG : square < 1e-30f ? BIG : 1.0f, a = scale * re, b = scale * im;
    out[first + i] = precise::sqrt(a * a + b * b) * (square > 1e30f ? BIG : square < 1e-30f ? 1.0f / BIG : 1.0f);
  } else {
    out[first + i] = square;
  }
}
