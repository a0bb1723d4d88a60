#include "common/complex.h"
// The gradients of cross_sums.metal, given those of its sums over all frames, cotangent [rows, 4, bins].
const uint count = x_shape[1], bins = x_shape[2] / 2;
const size_t row = threadgroup_position_in_grid.z, share = threadgroup_position_in_grid.y;
const uint frames = min(uint(SHARE), count - uint(share) * SHARE);
const uint first = threadgroup_position_in_grid.x * TILE, end = min(first + TILE, bins);

for (uint k = first + thread_position_in_threadgroup.x; k < end; k += THREADS) {
  const auto pulls = cotangent + row * 4 * bins + k;
  const float xx = 2.0f * pulls[0], yy = 2.0f * pulls[bins];
  const float2 xy = float2(pulls[2 * size_t(bins)], pulls[3 * size_t(bins)]);
  size_t at = ((row * count + share * SHARE) * bins + k) * 2;
  for (uint f = 0; f < frames; ++f, at += 2 * bins) {
    const float2 a = load2(x + at), b = load2(y + at);
    store2(dx + at, a * xx + complex_product(conjugate(xy), b));
    store2(dy + at, b * yy + complex_product(xy, a));
  }
}
