#include "signal/spectral/framing.h"
// A tile is FRAMES consecutive frames of x. A group transforms them, and writes their spectra or POWER.
// FOLDED doubles each bin that stands for two. With SUM it takes geometry[3] frames, and writes their summed power.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1, WIDTH = POWER ? BINS : 2 * BINS;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];
threadgroup float spare[FRAMES * (SIDE > 1 ? 2 * BINS : 3)];

const uint count = geometry[2], share = SUM ? geometry[3] : FRAMES;
const Framing<FFT, FRAMES, THREADS, LANES, TREND, PADDED, EMPHASIS> framing = {
    uint(x_shape[1]), count, PADDED ? uint(window_shape[0]) : 2 * POINTS, geometry[0], geometry[1], retained[0]};
const uint worker = thread_position_in_threadgroup.x, group = threadgroup_position_in_grid.x;
const uint begin = group * share, end = min(begin + share, SIDE > 1 && !SUM ? x_shape[0] * count : count);
const size_t row = threadgroup_position_in_grid.y;
device float* results = out + (SUM ? row * ((count + share - 1) / share) + group : row * count + begin) * WIDTH;
const Columns<SIDE, WIDTH> columns = {spare};
const device float2* roots = (const device float2*)table;

for (uint first = begin; first < end; first += FRAMES) {
  const uint frames = min(uint(FRAMES), end - first);
  framing.load(tile, spare, x + row * x_shape[1], window, first, frames, worker);
  FFT::transform(tile, frames, roots, worker, THREADS);

  OUTER_LOOP for (uint turn = 0; turn <= POINTS / 2; turn += THREADS) {
    const uint k = turn + worker, mirror = POINTS - k;
    if (k > POINTS / 2) break;
    const float2 root = roots[k];
    const float gain = FOLDED && k ? 2.0f : 1.0f;
    float low_total = 0.0f, high_total = 0.0f;
    GPU_UNROLL SIMD_SUM_LOOP(low_total, high_total)
    for (int f = 0; f < FRAMES; ++f) {
      const BinPair bins = FFT::load_bins(tile + FFT::frame(f), k, root);
      if (SIDE == 1 && f >= int(frames)) continue;
      if (SUM) {
        low_total += squared_size(bins.low);
        high_total += squared_size(bins.high);
      } else if (POWER) {
        columns.put(results, f, k, squared_size(bins.low) * gain);
        columns.put(results, f, mirror, squared_size(bins.high) * gain);
      } else {
        columns.put_pair(results, f, k, bins.low * gain);
        columns.put_pair(results, f, mirror, bins.high * gain);
      }
    }
    if (SUM) {
      const float2 earlier = first > begin ? float2(results[k], results[mirror]) : float2(0.0f, 0.0f);
      results[k] = earlier.x + low_total * gain;
      results[mirror] = earlier.y + high_total * gain;
    }
  }
  if (!SUM) {
    columns.flush(results, frames);
    break;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
