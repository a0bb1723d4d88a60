#include "signal/spectral/tile_fft.h"
// How frames of a signal get into a tile: less their trend, with EMPHASIS, and windowed.

// A frame's least-squares line. It is taken from the first sample, so that a large offset costs no accuracy.
struct Line {
  float pivot, mean, slope;
};

// One SIMD group fits TREND terms to the `length` samples of a frame, which are at most SIZE.
template <int TREND, int SIZE, int LANES, typename Frame>
METAL_FUNC Line fitted(Frame frame, int length, int lane) {
  const float pivot = float(frame[0]), n = float(length);
  float sum = 0.0f, moment = 0.0f;
  GPU_UNROLL SIMD_SUM_LOOP(sum, moment)
  for (int i = 0; i < (LANES == 1 ? length : SIZE); i += LANES) {
    const float value = LANES == 1 || i + lane < length ? float(frame[i + lane]) - pivot : 0.0f;
    sum += value;
    if (TREND > 1) moment += value * (float(i + lane) - 0.5f * (n - 1.0f));
  }
  sum = simd_sum(sum);
  if (TREND > 1) moment = simd_sum(moment);
  return {pivot, sum / n, length > 1 ? moment * 12.0f / (n * (n * n - 1.0f)) : 0.0f};
}

template <int TREND>
METAL_FUNC float detrended(float value, Line line, int i, int length) {
  if (TREND > 0) value = value - line.pivot - line.mean;
  if (TREND > 1) value -= line.slope * (float(i) - 0.5f * float(length - 1));
  return value;
}

// `count` frames of `length` samples lie `hop` apart in each row, the first `margin` samples early. Samples
// outside the row are zero, and TREND and EMPHASIS allow none. With EMPHASIS, each sample loses 1 - retained of
// the one before it, and the first of itself.
template <typename FFT, int FRAMES, int THREADS, int LANES, int TREND, bool PADDED, bool EMPHASIS>
struct Framing {
  enum : int { SIZE = 2 * FFT::POINTS };
  uint row_length, count, length, hop, margin;
  float retained;

  METAL_FUNC float conditioned(float value, float earlier, Line line, int i) const thread {
    if (EMPHASIS) return (value - earlier) + retained * detrended<TREND>(earlier, line, i, length);
    return detrended<TREND>(value, line, i, length);
  }

  // Half of each frame from `first` on, since separating the even from the odd spectrum doubles both. On the
  // CPU they may run on into later rows. `spare` holds FRAMES frames there, and on a GPU their lines.
  template <typename Samples, typename Window>
  METAL_FUNC void load(threadgroup float* tile, threadgroup float* spare, Samples row, Window window, uint first,
                       uint frames, uint worker) const thread {
    if constexpr (THREADS == 1) {
      for (uint f = 0; f < FRAMES; ++f) {
        const long start = long((first + f) % count) * hop - margin;
        const auto samples = row + (long((first + f) / count) * row_length + start);
        const int begin = int(clamp(-start, long(0), long(length)));
        const int end = f < frames ? int(clamp(row_length - start, long(begin), long(length))) : begin;
        const Line line = TREND > 0 && f < frames ? fitted<TREND, SIZE, 1>(samples, length, 0) : Line{};
        threadgroup float* frame = spare + f * SIZE;
        for (int i = 0; i < begin; ++i) frame[i] = 0.0f;
        if (EMPHASIS && f < frames) frame[0] = conditioned(float(samples[0]), float(samples[0]), line, 0) * (0.5f * window[0]);
        SIMD_LOOP for (int i = EMPHASIS ? 1 : begin; i < end; ++i)
          frame[i] = conditioned(float(samples[i]), float(samples[i - EMPHASIS]), line, i) * (0.5f * window[i]);
        for (int i = end; i < SIZE; ++i) frame[i] = 0.0f;
      }
      FFT::fill(tile, spare);
    } else {
      const long start = long(first) * hop - margin;
      const auto samples = row + start;
      threadgroup Line* lines = (threadgroup Line*)spare;
      if (TREND > 0) {
        UNROLL for (uint turn = 0; turn < FRAMES; turn += THREADS / LANES) {
          const uint f = turn + worker / LANES;
          const Line line = fitted<TREND, SIZE, LANES>(samples + min(f, frames - 1) * hop, length, worker % LANES);
          if (worker % LANES == 0 && f < FRAMES) lines[f] = line;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
      }
      UNROLL for (uint turn = 0; turn < SIZE; turn += THREADS) {
        const uint i = turn + worker;
        if (SIZE % THREADS && i >= SIZE) break;
        const bool covered = !PADDED || i < length;
        const float weight = covered ? 0.5f * window[i] : 0.0f;
        UNROLL for (uint f = 0; f < FRAMES; ++f) {
          // A position before the row wraps round to a large one.
          const bool inside = covered && uint(start) + i + f * hop < row_length;
          const float value = inside ? float((samples + i)[f * hop]) : 0.0f;
          const float earlier = EMPHASIS && inside ? float((samples + (i ? i - 1 : 0))[f * hop]) : 0.0f;
          Line line = {};
          if (TREND > 0) line = lines[f];
          tile[FFT::sample(f, i)] = conditioned(value, earlier, line, i) * weight;
        }
      }
    }
  }
};

// Frame f of an inverse FFT, read through the transposes of the window and of the emphasis.
template <typename FFT, bool EMPHASIS, typename Window>
struct Unwindowed {
  const threadgroup float* samples;
  Window window;
  uint f, length;
  float emphasis;

  METAL_FUNC float windowed(int i) const thread { return samples[FFT::sample(f, i)] * window[i]; }
  METAL_FUNC float operator[](int i) const thread {
    if (!EMPHASIS) return windowed(i);
    return windowed(i) - emphasis * ((i + 1 < int(length) ? windowed(i + 1) : 0.0f) + (i ? 0.0f : windowed(i)));
  }
};
