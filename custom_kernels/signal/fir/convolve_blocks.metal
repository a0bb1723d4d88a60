#include "signal/spectral/tile_fft.h"
// A long filter by uniformly partitioned overlap-save. With blocks of POINTS samples, spectra [rows, count,
// 2 * bins] are those of blocks j - 1 and j of x, and parts [partitions, 2 * bins] those of the taps' blocks.
// Block j of the convolution is the second half of the inverse FFT of the sum of parts[p] spectra[j - p].
// A group takes FRAMES blocks, and y gets plan[1] samples of each row from plan[0] on.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];
threadgroup float spare[SIDE > 1 ? FRAMES * 2 * BINS : 1];

const uint worker = thread_position_in_threadgroup.x, start = plan[0], size = plan[1];
const uint first_block = start / POINTS, blocks = (start + size - 1) / POINTS + 1 - first_block;
const size_t first = size_t(threadgroup_position_in_grid.x) * FRAMES, left = size_t(x_shape[0]) * blocks - first;
const uint frames = left < FRAMES ? uint(left) : FRAMES;
const int count = spectra_shape[1], partitions = parts_shape[0];
const device float2* roots = (const device float2*)table;

size_t rows[FRAMES];
int places[FRAMES];
OUTER_LOOP for (uint f = 0; f < FRAMES; ++f) {
  rows[f] = (first + min(f, frames - 1)) / blocks;
  places[f] = first_block + (first + min(f, frames - 1)) % blocks;
}

// The CPU sums along each spectrum, in vectors, before it takes the spectra side by side.
const Columns<SIDE, 2 * BINS> columns = {spare};
if constexpr (SIDE > 1) {
  float products[FRAMES * 2 * BINS];
  for (uint f = 0; f < FRAMES; ++f) {
    thread float* sums = products + f * (2 * BINS);
    for (int i = 0; i < int(2 * BINS); ++i) sums[i] = 0.0f;
    for (int p = max(places[f] - count + 1, 0); f < frames && p < min(places[f] + 1, partitions); ++p) {
      const auto spectrum = spectra + (rows[f] * count + (places[f] - p)) * (2 * BINS), part = parts + p * (2 * BINS);
      SIMD_LOOP for (int k = 0; k < int(BINS); ++k) {
        const float2 product = complex_product(load2(spectrum + 2 * k), load2(part + 2 * k));
        sums[2 * k] += product.x, sums[2 * k + 1] += product.y;
      }
    }
  }
  columns.fetch(&products[0], FRAMES);
}

for (uint k = worker; k <= POINTS / 2; k += THREADS) {
  const uint mirror = POINTS - k;
  const float2 root = roots[k];
  GPU_UNROLL SIMD_LOOP for (int f = 0; f < FRAMES; ++f) {
    BinPair bins = {float2(0.0f, 0.0f), float2(0.0f, 0.0f)};
    if (SIDE > 1) bins = {columns.get_pair(spectra, f, k), columns.get_pair(spectra, f, mirror)};
    for (int p = max(places[f] - count + 1, 0); SIDE == 1 && p < min(places[f] + 1, partitions); ++p) {
      const auto spectrum = (const device float2*)spectra + (rows[f] * count + (places[f] - p)) * BINS;
      const auto part = (const device float2*)parts + p * BINS;
      bins.low = bins.low + complex_product(spectrum[k], part[k]);
      bins.high = bins.high + complex_product(spectrum[mirror], part[mirror]);
    }
    FFT::store_bins(tile + FFT::frame(f), k, bins, root);
  }
}

FFT::inverse(tile, frames, roots, worker, THREADS);
if (SIDE > 1) FFT::empty(spare, tile);
const threadgroup float* samples = SIDE > 1 ? &spare[0] : &tile[0];

for (uint f = 0; f < frames; ++f) {
  const long origin = long(places[f]) * POINTS;
  const int begin = int(max(start - origin, long(0))), end = int(min(start + size - origin, long(POINTS)));
  device float* results = y + (long(rows[f] * size) + origin - start);
  int spoilt = 0;
  SIMD_SUM_LOOP(spoilt) for (int i = begin + worker; i < end; i += THREADS) {
    const float sum = results[i] = samples[FFT::sample(f, POINTS + i)];
    spoilt += !isfinite(sum);
  }
  // The FFT spreads a NaN or infinity to outputs that do not depend on it.
  for (int i = begin + worker; spoilt && i < end; i += THREADS) {
    if (isfinite(results[i])) continue;
    const long t = origin + i, last = min(t, long(x_shape[1]) - 1);
    float sum = 0.0f;
    for (long j = max(t - taps_shape[0] + 1, long(0)); j <= last && !isnan(sum); ++j)
      sum += taps[t - j] * x[rows[f] * x_shape[1] + j];
    results[i] = sum;
  }
}
