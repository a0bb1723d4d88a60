#include "common/complex.h"
// The step between the two FFTs of a filter in the frequency domain, for real rows of even length.
//
// A row's even and odd samples were the real and imaginary parts of a complex FFT of n points, `packed`
// [rows, 2n]. This separates the real spectrum from it, multiplies the first bins by `gains`, drops the
// rest, and packs the product in the same way for m points. It writes them in reverse and scaled, so that
// a forward FFT gives the samples. `before` and `after` hold exp(-i pi k / n) and exp(-i pi k / m).
// A thread takes the bins k and m - k in ROWS rows.
const uint n = packed_shape[1] / 2, m = after_shape[0] / 2 - 1, kept = gains_shape[0] / 2;
const uint tiles = (m / 2 + TILE) / TILE, first = threadgroup_position_in_grid.x % tiles * TILE;
const size_t first_row = size_t(threadgroup_position_in_grid.x / tiles) * ROWS;
const uint rows = min(uint(ROWS), packed_shape[0] - uint(first_row)), end = min(first + TILE, m / 2 + 1);

for (uint k = first + thread_position_in_threadgroup.x; k < end; k += THREADS) {
  // Each of the two bins is a weighted sum of one packed value and the conjugate of another.
  const uint bins[2] = {k, m - k};
  float2 own[2], mirrored[2];
  uint at[2], mirror_at[2];
  UNROLL for (int j = 0; j < 2; ++j) {
    const uint bin = min(bins[j], kept - 1);
    const float2 gain = load2(gains + 2 * bin) * (bins[j] < kept ? 0.25f / float(m) : 0.0f);
    const float2 root = load2(before + 2 * bin);
    own[j] = complex_product(gain, float2(1.0f + root.y, -root.x));
    mirrored[j] = complex_product(gain, float2(1.0f - root.y, root.x));
    at[j] = bin < n ? 2 * bin : 0;
    mirror_at[j] = bin ? 2 * (n - bin) : 0;
  }
  const float2 turn = conjugate(load2(after + 2 * k));

  float2 y[ROWS][2];
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const auto row = packed + (first_row + min(r, rows - 1)) * (2 * size_t(n));
    UNROLL for (int j = 0; j < 2; ++j) {
      y[r][j] = complex_product(own[j], load2(row + at[j])) +
                complex_product(mirrored[j], conjugate(load2(row + mirror_at[j])));
      if (k == 0) y[r][j].y = 0.0f;
    }
  }
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const float2 even = y[r][0] + conjugate(y[r][1]), odd = complex_product(turn, y[r][0] - conjugate(y[r][1]));
    device float2* results = (device float2*)out + (first_row + r) * m;
    if (r < rows) results[k ? m - k : 0] = float2(even.x - odd.y, even.y + odd.x);
    if (r < rows && k && 2 * k < m) results[k] = float2(even.x + odd.y, odd.x - even.y);
  }
}
