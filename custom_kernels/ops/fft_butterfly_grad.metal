#include "common/complex.h"
// The gradients of a radix-2 stage: dz, and each ROWS rows' share of the twiddles' as [shares, 2, butterflies].
// A thread takes EACH consecutive butterflies.
const uint butterflies = gate_shape[0];
const uint tiles = (butterflies + THREADS * EACH - 1) / (THREADS * EACH);
const uint first = (threadgroup_position_in_grid.x % tiles * THREADS + thread_index_in_threadgroup) * EACH;
const size_t share = threadgroup_position_in_grid.x / tiles;
if (first >= butterflies) return;
const uint count = EACH == 1 ? 1 : min(uint(EACH), butterflies - first);
const uint rows = min(uint(ROWS), z_shape[0] - uint(share) * ROWS);

constexpr uint SPAN = 1u << STAGE;
float2 sums[EACH];
for (uint e = 0; e < count; ++e) sums[e] = float2(0.0f, 0.0f);
for (uint row = 0; row < rows; ++row) {
  const size_t start = (share * ROWS + row) * butterflies * 4;
  for (uint e = 0; e < count; ++e) {
    const size_t j = first + e, i = start + 2 * (2 * j - j % SPAN), k = i + 2 * size_t(SPAN);
    const float2 upper = load2(cotangent + i), lower = load2(cotangent + k), v = load2(z + k);
    const float2 dt = (upper - lower) * (float(rev[j]) >= 0.5f ? -1.0f : 1.0f);
    const bool open = float(gate[j]) != 0.0f;
    store2(dz + i, open ? upper + lower : upper);
    store2(dz + k, open ? complex_product(dt, float2(float(tw_re[j]), -float(tw_im[j]))) : lower);
    if (open) sums[e] = sums[e] + complex_product(dt, conjugate(v));
  }
}
for (uint e = 0; e < count; ++e) {
  dtwiddles[2 * share * butterflies + first + e] = sums[e].x;
  dtwiddles[(2 * share + 1) * butterflies + first + e] = sums[e].y;
}
