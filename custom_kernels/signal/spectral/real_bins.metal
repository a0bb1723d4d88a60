#include "signal/spectral/bins.h"
// The size[0] / 2 + 1 bins of each real row, from its complex FFT in `spectra`; or their POWER, to which FOLDED
// adds that of their mirror images. A thread takes HELD bins in ROWS rows.
const int samples = size[0], bins = samples / 2 + 1, tiles = (bins - 1) / (THREADS * HELD) + 1;
const int first = (threadgroup_position_in_grid.x % tiles * THREADS + thread_position_in_threadgroup.x) * HELD;
const size_t first_row = size_t(threadgroup_position_in_grid.x / tiles) * ROWS;
const int rows = min(ROWS, spectra_shape[0] - int(first_row)), count = HELD == 1 ? 1 : min(HELD, bins - first);
if (first >= bins) return;

float re[ROWS][HELD], im[ROWS][HELD];
UNROLL for (int r = 0; r < ROWS; ++r) {
  const auto row = spectra + (first_row + min(r, rows - 1)) * spectra_shape[1];
  const Bins<PACKED, decltype(spectra + 0), decltype(roots + 0)> source = {row, roots, spectra_shape[1] / 2};
  source.template read<HELD, 1>(re[r], im[r], first, bins);
}
UNROLL for (int r = 0; r < ROWS; ++r) {
  if (r >= rows) break;
  device float* results = out + ((first_row + r) * bins + first) * (POWER ? 1 : 2);
  SIMD_LOOP for (int e = 0; e < count; ++e) {
    const bool is_real = first + e == 0 || first + e == samples - (first + e);
    const float2 bin = float2(re[r][e], is_real ? 0.0f : im[r][e]);
    if (POWER) results[e] = squared_size(bin) * (FOLDED && !is_real ? 2.0f : 1.0f);
    else store2(results + 2 * e, bin);
  }
}
