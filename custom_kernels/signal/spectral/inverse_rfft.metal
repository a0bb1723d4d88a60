#include "signal/spectral/tile_fft.h"
// A group turns FRAMES rows of spectra [count, 2 * bins] into real frames.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];

const uint worker = thread_position_in_threadgroup.x;
const size_t first = size_t(threadgroup_position_in_grid.x) * FRAMES;
const uint frames = min(uint(FRAMES), uint(spectra_shape[0] - first));
const auto bins = spectra + first * (2 * BINS);
const device float2* roots = (const device float2*)table;

for (uint k = worker; k <= POINTS / 2; k += THREADS) {
  const uint mirror = POINTS - k;
  const float2 root = roots[k];
  UNROLL
  for (uint f = 0; f < FRAMES; ++f) {
    const auto row = bins + min(f, frames - 1) * (2 * BINS);
    const float2 low = float2(row[2 * k], row[2 * k + 1]), high = float2(row[2 * mirror], row[2 * mirror + 1]);
    FFT::store_for_inverse(tile + FFT::frame(f), k, low, high, root);
  }
}

FFT::transform(tile, frames, roots, worker, THREADS);

for (uint m = worker; m < POINTS; m += THREADS) {
  device float2* results = (device float2*)out + first * POINTS + m;
  UNROLL
  for (uint f = 0; f < FRAMES; ++f) {
    if (f < frames) results[f * POINTS] = FFT::samples(tile + FFT::frame(f), m);
  }
}
