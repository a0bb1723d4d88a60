#include "common/complex.h"
// Over SHARE frames of the spectra x and y [rows, count, 2 * bins], the sums of |x|^2, |y|^2 and the two
// parts of conj(x) * y, as out [rows, shares, 4, bins]. A thread takes HELD neighbouring bins.
const uint count = x_shape[1], bins = x_shape[2] / 2, shares = (count + SHARE - 1) / SHARE;
const size_t row = threadgroup_position_in_grid.z, share = threadgroup_position_in_grid.y;
const uint frames = min(uint(SHARE), count - uint(share) * SHARE);
const uint first = (threadgroup_position_in_grid.x * THREADS + thread_position_in_threadgroup.x) * HELD;
if (first >= bins) return;
const int held = HELD == 1 ? 1 : min(uint(HELD), bins - first);

float sums[4][HELD] = {};
size_t at = ((row * count + share * SHARE) * bins + first) * 2;
for (uint f = 0; f < frames; ++f, at += 2 * bins) {
  SIMD_LOOP for (int k = 0; k < held; ++k) {
    const float2 a = load2(x + at + 2 * k), b = load2(y + at + 2 * k), product = complex_product(conjugate(a), b);
    sums[0][k] += squared_size(a), sums[1][k] += squared_size(b);
    sums[2][k] += product.x, sums[3][k] += product.y;
  }
}
UNROLL for (int part = 0; part < 4; ++part)
  for (int k = 0; k < held; ++k) (out + ((row * shares + share) * 4 + part) * bins + first)[k] = sums[part][k];
