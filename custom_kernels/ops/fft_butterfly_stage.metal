#include "common/complex.h"
// One radix-2 FFT stage over rows of interleaved complex values.
// A thread takes EACH consecutive butterflies in ROWS consecutive rows, which share their twiddles.
const uint butterflies = gate_shape[0];
const uint tiles = (butterflies + THREADS * EACH - 1) / (THREADS * EACH);
const uint first = (threadgroup_position_in_grid.x % tiles * THREADS + thread_index_in_threadgroup) * EACH;
const uint first_row = threadgroup_position_in_grid.x / tiles * ROWS;
if (first >= butterflies) return;
const uint count = EACH == 1 ? 1 : min(uint(EACH), butterflies - first);
const uint rows = min(uint(ROWS), z_shape[0] - first_row);

// Butterflies in one run read and write neighbouring values.
constexpr uint SPAN = 1u << STAGE, RUN = SPAN < EACH ? SPAN : EACH;
for (uint row = 0; row < rows; ++row) {
  const size_t start = size_t(first_row + row) * butterflies * 4;
  SIMD_LOOP for (uint run = 0; run < count / RUN; ++run) {
    const size_t j0 = first + size_t(run) * RUN;
    const size_t i0 = start + 2 * (2 * j0 - (SPAN <= EACH ? 0 : j0 % SPAN));
    for (uint offset = 0; offset < RUN; ++offset) {
      const size_t j = j0 + offset, i = i0 + 2 * offset, k = i + 2 * size_t(SPAN);
      const float2 u = load2(z + i), v = load2(z + k);
      const float sign = float(rev[j]) >= 0.5f ? -1.0f : 1.0f;
      const float2 t = complex_product(float2(sign * float(tw_re[j]), sign * float(tw_im[j])), v);
      const bool open = float(gate[j]) != 0.0f;
      store2(out + i, float2(open ? u.x + t.x : u.x, open ? u.y + t.y : u.y));
      store2(out + k, float2(open ? u.x - t.x : v.x, open ? u.y - t.y : v.y));
    }
  }
}
