#include "signal/spectral/tile_fft.h"
// A tile is FRAMES consecutive frames of one row of x. A group removes their trend, windows and transforms
// them, and writes their spectra or POWER. With SUM it takes several tiles and writes their summed power.
// With EMPHASIS, each sample loses 1 - retained[0] of the one before it ahead of the window.
// A frame's even and odd samples are the real and imaginary parts of an FFT of half the size.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];
threadgroup float pivots[FRAMES], means[FRAMES], slopes[FRAMES];

// The first frame starts `margin` samples early. Samples outside the row are zero; TREND allows none.
const uint hop = geometry[0], margin = geometry[1], count = geometry[2], share = SUM ? geometry[3] : FRAMES;
const uint length = PADDED ? window_shape[0] : 2 * POINTS, row_length = x_shape[1];
const uint worker = thread_position_in_threadgroup.x, group = threadgroup_position_in_grid.x;
const uint begin = group * share, end = min(begin + share, count);
const size_t row = threadgroup_position_in_grid.y;
const size_t first_spectrum = SUM ? row * ((count + share - 1) / share) + group : row * count + begin;
device float* results = out + first_spectrum * (POWER ? BINS : 2 * BINS);
const device float2* roots = (const device float2*)table;
const float middle = 0.5f * float(length - 1);

for (uint first = begin; first < end; first += FRAMES) {
  const uint frames = min(uint(FRAMES), end - first);
  const long start = long(first) * hop - margin;
  const auto samples = x + (long(row * row_length) + start);

  // Sums are taken from a frame's first sample, so that a large offset costs no accuracy.
  if (TREND > 0) {
    const int lane = worker % LANES;
    GPU_UNROLL
    for (uint turn = 0; turn < FRAMES; turn += THREADS / LANES) {
      const uint f = turn + worker / LANES;
      const auto frame = samples + min(f, frames - 1) * hop;
      const float pivot = float(frame[0]);
      float sum = 0.0f, moment = 0.0f;
      GPU_UNROLL SIMD_SUM_LOOP(sum, moment)
      for (int i = 0; i < int(2 * POINTS); i += LANES) {
        const float value = i + lane < int(length) ? float(frame[i + lane]) - pivot : 0.0f;
        sum += value;
        if (TREND > 1) moment += value * (float(i + lane) - middle);
      }
      sum = simd_sum(sum);
      if (TREND > 1) moment = simd_sum(moment);
      if (lane == 0 && f < FRAMES) {
        const float n = float(length);
        pivots[f] = pivot;
        means[f] = sum / n;
        slopes[f] = length > 1 ? moment * 12.0f / (n * (n * n - 1.0f)) : 0.0f;
      }
    }
  }
  // The trends must be in place, and the last tile's results read.
  if (TREND > 0 || SUM) threadgroup_barrier(mem_flags::mem_threadgroup);

  GPU_UNROLL
  for (uint turn = 0; turn < 2 * POINTS; turn += THREADS) {
    const uint i = turn + worker;
    if (2 * POINTS % THREADS && i >= 2 * POINTS) break;
    threadgroup float* slot = tile + FFT::point(i / 2) + i % 2 * SIDE;
    const bool covered = !PADDED || i < length;
    // Separating the even from the odd spectrum doubles both.
    const float weight = covered ? 0.5f * window[i] : 0.0f;
    UNROLL
    for (uint f = 0; f < FRAMES; ++f) {
      // A position before the row wraps round to a large one.
      const bool inside = covered && uint(start) + i + f * hop < row_length;
      float value = inside ? float((samples + i)[f * hop]) : 0.0f;
      if (EMPHASIS) {
        const float earlier = inside ? float((samples + (i ? i - 1 : 0))[f * hop]) : 0.0f;
        value = (value - earlier) + retained[0] * (TREND > 0 ? earlier - pivots[f] - means[f] : earlier);
      } else if (TREND > 0) {
        value = value - pivots[f] - means[f];
      }
      if (TREND > 1) value -= slopes[f] * (float(i) - middle);
      slot[FFT::frame(f)] = value * weight;
    }
  }

  FFT::transform(tile, frames, roots, worker, THREADS);

  for (uint k = worker; k <= POINTS / 2; k += THREADS) {
    const uint mirror = POINTS - k;
    const threadgroup float* low_slot = tile + FFT::bin(k);
    const threadgroup float* high_slot = tile + FFT::bin(k ? mirror : 0);
    const float2 root = roots[k];
    const float gain = FOLDED && k ? 2.0f : 1.0f;
    float2 total = SUM && first > begin ? float2(results[k], results[mirror]) : float2(0.0f, 0.0f);
    UNROLL
    for (uint f = 0; f < FRAMES; ++f) {
      const float2 a = FFT::load(low_slot + FFT::frame(f)), b = FFT::load(high_slot + FFT::frame(f));
      const float2 even = float2(a.x + b.x, a.y - b.y);
      const float2 odd = complex_product(float2(a.y + b.y, b.x - a.x), root);
      const float2 low = even + odd, high = float2(even.x - odd.x, odd.y - even.y);
      const float2 power = float2(low.x * low.x + low.y * low.y, high.x * high.x + high.y * high.y) * gain;
      if (f >= frames) continue;
      if (SUM) {
        total = total + power;
      } else if (POWER) {
        (results + k)[f * BINS] = power.x;
        (results + mirror)[f * BINS] = power.y;
      } else {
        ((device float2*)results + k)[f * BINS] = low;
        ((device float2*)results + mirror)[f * BINS] = high;
      }
    }
    if (SUM) {
      results[k] = total.x;
      results[mirror] = total.y;
    }
  }
  if (!SUM) break;
}
