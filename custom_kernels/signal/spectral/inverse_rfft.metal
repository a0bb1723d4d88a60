#include "signal/spectral/tile_fft.h"
// A group turns FRAMES rows of spectra [count, 2 * bins] into real frames.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];
threadgroup float spare[SIDE > 1 ? FRAMES * 2 * BINS : 1];

const uint worker = thread_position_in_threadgroup.x;
const size_t first = size_t(threadgroup_position_in_grid.x) * FRAMES;
const uint frames = min(uint(FRAMES), uint(spectra_shape[0] - first));
const auto rows = spectra + first * (2 * BINS);
const Columns<SIDE, 2 * BINS> columns = {spare};
const device float2* roots = (const device float2*)table;

columns.fetch(rows, frames);
for (uint k = worker; k <= POINTS / 2; k += THREADS) {
  const float2 root = roots[k];
  GPU_UNROLL SIMD_LOOP
  for (int f = 0; f < FRAMES; ++f) {
    const uint at = SIDE > 1 ? f : min(uint(f), frames - 1);
    FFT::store_bins(tile + FFT::frame(f), k, {columns.get_pair(rows, at, k), columns.get_pair(rows, at, POINTS - k)}, root);
  }
}

FFT::inverse(tile, frames, roots, worker, THREADS);

device float* results = out + first * (2 * POINTS);
if constexpr (SIDE > 1) {
  FFT::empty(spare, tile);
  for (int i = 0; i < int(frames * 2 * POINTS); ++i) results[i] = spare[i];
} else {
  for (uint m = worker; m < POINTS; m += THREADS) {
    UNROLL for (uint f = 0; f < FRAMES; ++f) {
      if (f < frames) ((device float2*)results + m)[f * POINTS] = FFT::load(tile + FFT::frame(f) + FFT::point(m));
    }
  }
}
