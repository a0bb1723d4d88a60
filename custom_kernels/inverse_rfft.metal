#include "tile_fft.h"
// A group turns FRAMES rows of spectra [count, 2 * bins] into real frames. The inverse FFT of half the
// size gives a frame's even and odd samples; it is the conjugate of the conjugate's forward FFT.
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
  threadgroup float* low_slot = tile + FFT::point(k);
  threadgroup float* high_slot = tile + FFT::point(k ? mirror : 0);
  const float2 root = roots[k];
  UNROLL
  for (uint f = 0; f < FRAMES; ++f) {
    const auto row = bins + min(f, frames - 1) * (2 * BINS);
    float2 a = float2(row[2 * k], row[2 * k + 1]), b = float2(row[2 * mirror], row[2 * mirror + 1]);
    if (k == 0) a.y = b.y = 0.0f;
    const float2 even = float2(a.x + b.x, b.y - a.y);
    const float2 odd = complex_product(float2(-a.y - b.y, b.x - a.x), root);
    FFT::store(low_slot + FFT::frame(f), even + odd);
    FFT::store(high_slot + FFT::frame(f), float2(even.x - odd.x, odd.y - even.y));
  }
}

FFT::transform(tile, frames, roots, worker, THREADS);

constexpr float SCALE = 0.5f / POINTS;
for (uint m = worker; m < POINTS; m += THREADS) {
  const threadgroup float* slot = tile + FFT::bin(m);
  device float2* results = (device float2*)out + first * POINTS + m;
  UNROLL
  for (uint f = 0; f < FRAMES; ++f) {
    if (f < frames) results[f * POINTS] = FFT::load(slot + FFT::frame(f)) * float2(SCALE, -SCALE);
  }
}
