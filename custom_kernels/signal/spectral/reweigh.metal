#include "signal/spectral/bins.h"
// The step between the two FFTs of a filter in the frequency domain, from real rows of sizes[0] samples to
// ones of sizes[1]. It multiplies the first sizes[2] bins of `spectra` by their gains, and drops the rest.
// It writes them in reverse and scaled, so that a forward FFT gives the samples: with EVEN in pairs, as the parts
// of its results, and otherwise as their real parts. `after` holds exp(-2 pi i k / sizes[1]).
//
// `gains` has one row, or one for each of the spectra, and GAINS floats for each bin. They are multiplied by
// factors[0]; by factors[1] and factors[2] where the bin is its own mirror image before, and after; and in their
// imaginary parts by factors[3].
// A thread takes HELD bins k in ROWS rows, and with EVEN the bins m - k too.
constexpr int SIDES = EVEN ? 2 : 1;
const int samples = sizes[0], outputs = sizes[1], kept = sizes[2], m = EVEN ? outputs / 2 : outputs;
const int tiles = m / 2 / (THREADS * HELD) + 1;
const int first = (threadgroup_position_in_grid.x % tiles * THREADS + thread_position_in_threadgroup.x) * HELD;
const size_t first_row = size_t(threadgroup_position_in_grid.x / tiles) * ROWS;
const int rows = min(ROWS, spectra_shape[0] - int(first_row)), count = HELD == 1 ? 1 : min(HELD, m / 2 + 1 - first);
if (first > m / 2) return;

float re[ROWS][SIDES][HELD], im[ROWS][SIDES][HELD];
UNROLL for (int r = 0; r < ROWS; ++r) {
  const auto row = spectra + (first_row + min(r, rows - 1)) * spectra_shape[1];
  const Bins<PACKED, decltype(spectra + 0), decltype(before + 0)> source = {row, before, spectra_shape[1] / 2};
  source.template read<HELD, 1>(re[r][0], im[r][0], first, kept);
  if (EVEN) source.template read<HELD, -1>(re[r][SIDES - 1], im[r][SIDES - 1], m - first, kept);
}

const float scale = factors[0] / float(outputs), real_before = factors[1], real_after = factors[2], sign = factors[3];
UNROLL for (int r = 0; r < ROWS; ++r) {
  const auto row_gains = gains + (BY_ROW ? (first_row + min(r, rows - 1)) * kept * GAINS : 0);
  UNROLL for (int side = 0; side < SIDES; ++side) {
    const long begin = side ? max(m - first - kept + 1, 0) : 0, end = side ? count : min(count, kept - first);
    SIMD_LOOP for (long e = HELD == 1 ? 0 : begin; e < (HELD == 1 ? 1 : end); ++e) {
      const long k = side ? m - first - e : first + e, at = HELD == 1 ? min(k, long(kept - 1)) : k;
      const int bin = side ? m - first - int(e) : first + int(e);
      const bool was_real = bin == 0 || bin == samples - bin, is_real = bin == 0 || bin == outputs - bin;
      float2 y = float2(re[r][side][e], im[r][side][e]);
      if (GAINS == 1) y = y * row_gains[at];
      if (GAINS == 2) y = complex_product(y, float2(row_gains[2 * at], sign * row_gains[2 * at + 1]));
      y = y * (scale * (was_real ? real_before : 1.0f) * (is_real ? real_after : 1.0f));
      re[r][side][e] = y.x;
      im[r][side][e] = is_real ? 0.0f : y.y;
    }
  }
}

UNROLL for (int r = 0; r < ROWS; ++r) {
  // What goes to the places m - k, and to k.
  float2 upper[HELD], lower[HELD];
  SIMD_LOOP for (int e = 0; e < count; ++e) {
    const float2 low = float2(re[r][0][e], im[r][0][e]), high = float2(re[r][SIDES - 1][e], -im[r][SIDES - 1][e]);
    const float2 even = EVEN ? low + high : low;
    const float2 odd = EVEN ? complex_product(conjugate(load2(after + 2 * long(first) + 2 * e)), low - high) : float2(0.0f, 0.0f);
    upper[e].x = even.x - odd.y, upper[e].y = even.y + odd.x;
    lower[e].x = even.x + odd.y, lower[e].y = odd.x - even.y;
  }
  if (r >= rows) break;
  device float2* results = (device float2*)out + (first_row + r) * m;
  if (HELD == 1) {
    results[first ? m - first : 0] = upper[0];
    if (first && first < m - first) results[first] = lower[0];
  } else {
    if (first == 0) results[0] = upper[0];
    for (long e = first == 0; e < count; ++e) results[m - first - e] = upper[e];
    for (long e = first == 0; e < min(count, (m + 1) / 2 - first); ++e) results[first + e] = lower[e];
  }
}
