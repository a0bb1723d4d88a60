#include "common/complex.h"
// The gradients of cross_sums.metal, given those of its sums over all frames, cotangent [rows, 4, bins].
const uint count = x_shape[1], bins = x_shape[2] / 2;
const size_t row = threadgroup_position_in_grid.z, share = threadgroup_position_in_grid.y;
const uint frames = min(uint(SHARE), count - uint(share) * SHARE);
const uint first = (threadgroup_position_in_grid.x * THREADS + thread_position_in_threadgroup.x) * HELD;
if (first >= bins) return;
const int held = HELD == 1 ? 1 : min(uint(HELD), bins - first);

const auto of_xx = cotangent + row * 4 * bins + first, of_yy = of_xx + bins, of_re = of_yy + bins, of_im = of_re + bins;
size_t at = ((row * count + share * SHARE) * bins + first) * 2;
for (uint f = 0; f < frames; ++f, at += 2 * bins) {
  SIMD_LOOP for (int k = 0; k < held; ++k) {
    const float2 a = load2(x + at + 2 * k), b = load2(y + at + 2 * k), of_xy = float2(of_re[k], of_im[k]);
    store2(dx + at + 2 * k, a * (2.0f * of_xx[k]) + complex_product(conjugate(of_xy), b));
    store2(dy + at + 2 * k, b * (2.0f * of_yy[k]) + complex_product(of_xy, a));
  }
}
