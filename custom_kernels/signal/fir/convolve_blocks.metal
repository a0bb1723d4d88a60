#include "signal/spectral/tile_fft.h"
// A long filter by uniformly partitioned overlap-save. With blocks of POINTS samples, spectra [rows, count,
// 2 * bins] are those of blocks j - 1 and j of x, and parts [partitions, 2 * bins] those of the taps' blocks.
// Block j of the convolution is the second half of the inverse FFT of the sum of parts[p] spectra[j - p].
// A group takes FRAMES blocks, and y gets plan[1] samples of each row from plan[0] on.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];

const uint worker = thread_position_in_threadgroup.x, start = plan[0], size = plan[1];
const uint first_block = start / POINTS, blocks = (start + size - 1) / POINTS + 1 - first_block;
const size_t first = size_t(threadgroup_position_in_grid.x) * FRAMES, left = size_t(x_shape[0]) * blocks - first;
const uint frames = left < FRAMES ? uint(left) : FRAMES;
const int count = spectra_shape[1], partitions = parts_shape[0];
const device float2* roots = (const device float2*)table;

size_t rows[FRAMES];
int places[FRAMES];
UNROLL for (uint f = 0; f < FRAMES; ++f) {
  rows[f] = (first + min(f, frames - 1)) / blocks;
  places[f] = first_block + (first + min(f, frames - 1)) % blocks;
}

for (uint k = worker; k <= POINTS / 2; k += THREADS) {
  const uint mirror = POINTS - k;
  GPU_UNROLL for (uint f = 0; f < FRAMES; ++f) {
    float2 low = float2(0.0f, 0.0f), high = low;
    for (int p = max(places[f] - count + 1, 0); p < min(places[f] + 1, partitions); ++p) {
      const auto spectrum = (const device float2*)spectra + (rows[f] * count + (places[f] - p)) * BINS;
      const auto part = (const device float2*)parts + p * BINS;
      low = low + complex_product(spectrum[k], part[k]);
      high = high + complex_product(spectrum[mirror], part[mirror]);
    }
    FFT::store_for_inverse(tile + FFT::frame(f), k, low, high, roots[k]);
  }
}

FFT::transform(tile, frames, roots, worker, THREADS);

for (uint f = 0; f < frames; ++f) {
  for (uint m = worker; m < POINTS / 2; m += THREADS) {
    const float2 pair = FFT::samples(tile + FFT::frame(f), POINTS / 2 + m);
    UNROLL for (uint odd = 0; odd < 2; ++odd) {
      const uint t = places[f] * POINTS + 2 * m + odd;
      if (t - start >= size) continue;
      float sum = pair[odd];
      if (!isfinite(sum)) {
        // The FFT spreads a NaN or infinity to outputs that do not depend on it.
        const long last = min(long(t), long(x_shape[1]) - 1);
        sum = 0.0f;
        for (long i = max(long(t) - taps_shape[0] + 1, long(0)); i <= last && !isnan(sum); ++i)
          sum += taps[t - i] * x[rows[f] * x_shape[1] + i];
      }
      y[rows[f] * size + (t - start)] = sum;
    }
  }
}
