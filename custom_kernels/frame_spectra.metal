#include "tile_fft.h"
// A group takes FRAMES consecutive frames of one row of x: it removes their trend, windows them and
// transforms them. It writes their spectra or, with POWER, their power, summed over the group with SUM.
// A frame's even and odd samples are the real and imaginary parts of an FFT of half the size.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];
threadgroup float pivots[FRAMES], means[FRAMES], slopes[FRAMES];

const uint worker = thread_position_in_threadgroup.x;
const uint length = PADDED ? window_shape[0] : 2 * POINTS;
// The first frame starts `margin` samples early. Samples outside the row are zero, but not with TREND.
const uint step = HOP ? HOP : geometry[0], margin = geometry[1], count = geometry[2];
const uint row_length = x_shape[1], tiles = (count + FRAMES - 1) / FRAMES;
const size_t row = threadgroup_position_in_grid.y;
const uint first = threadgroup_position_in_grid.x * FRAMES;
const uint frames = min(uint(FRAMES), count - first);
const long start = long(first) * step - margin;
const auto samples = x + (long(row * row_length) + start);
const device float2* roots = (const device float2*)table;
const float middle = 0.5f * float(length - 1);

// Sums are taken from a frame's first sample, so that a large offset costs no accuracy.
if (TREND > 0) {
  const int lane = worker % LANES;
  GPU_UNROLL
  for (uint turn = 0; turn < FRAMES; turn += THREADS / LANES) {
    const uint f = turn + worker / LANES;
    const auto frame = samples + min(f, frames - 1) * step;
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
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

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
    const bool inside = covered && uint(start) + i + f * step < row_length;
    float value = inside ? float((samples + i)[f * step]) : 0.0f;
    if (TREND > 0) value = value - pivots[f] - means[f];
    if (TREND > 1) value -= slopes[f] * (float(i) - middle);
    slot[FFT::frame(f)] = value * weight;
  }
}

FFT::transform(tile, frames, roots, worker, THREADS);

const size_t first_spectrum = SUM ? row * tiles + threadgroup_position_in_grid.x : row * count + first;
device float* results = out + first_spectrum * (POWER ? BINS : 2 * BINS);
for (uint k = worker; k <= POINTS / 2; k += THREADS) {
  const uint mirror = POINTS - k;
  const threadgroup float* low_slot = tile + FFT::bin(k);
  const threadgroup float* high_slot = tile + FFT::bin(k ? mirror : 0);
  const float2 root = roots[k];
  const float gain = FOLDED && k ? 2.0f : 1.0f;
  float low_sum = 0.0f, high_sum = 0.0f;
  UNROLL
  for (uint f = 0; f < FRAMES; ++f) {
    const float2 a = FFT::load(low_slot + FFT::frame(f)), b = FFT::load(high_slot + FFT::frame(f));
    const float2 even = float2(a.x + b.x, a.y - b.y);
    const float2 odd = complex_product(float2(a.y + b.y, b.x - a.x), root);
    const float2 low = even + odd, high = float2(even.x - odd.x, odd.y - even.y);
    const float low_power = low.x * low.x + low.y * low.y, high_power = high.x * high.x + high.y * high.y;
    if (f >= frames) continue;
    if (SUM) {
      low_sum += low_power;
      high_sum += high_power;
    } else if (POWER) {
      (results + k)[f * BINS] = gain * low_power;
      (results + mirror)[f * BINS] = gain * high_power;
    } else {
      ((device float2*)results + k)[f * BINS] = low;
      ((device float2*)results + mirror)[f * BINS] = high;
    }
  }
  if (SUM) {
    results[k] = gain * low_sum;
    results[mirror] = gain * high_sum;
  }
}
