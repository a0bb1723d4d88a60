#include "signal/spectral/framing.h"
// The gradient of each frame that frame_spectra.metal cuts from x, as out [rows, count, length], given the
// cotangent of its result. For the POWER, the group first transforms its frames again.
using FFT = TileFFT<R0, R1, R2, SIDE>;
constexpr uint POINTS = FFT::POINTS, BINS = POINTS + 1, WIDTH = POWER ? BINS : 2 * BINS;
alignas(16) threadgroup float tile[FRAMES * FFT::FLOATS_PER_FRAME];
threadgroup float spare[FRAMES * (SIDE > 1 ? 2 * BINS : 3)];
threadgroup Line lines[FRAMES];

const uint count = geometry[2], length = PADDED ? window_shape[0] : 2 * POINTS;
const Framing<FFT, FRAMES, THREADS, LANES, TREND, PADDED, EMPHASIS> framing = {
    uint(x_shape[1]), count, length, geometry[0], geometry[1], retained[0]};
const uint worker = thread_position_in_threadgroup.x, first = threadgroup_position_in_grid.x * FRAMES;
const uint frames = min(uint(FRAMES), (SIDE > 1 && !SUM ? x_shape[0] * count : count) - first);
const size_t row = threadgroup_position_in_grid.y;
const auto cotangents = cotangent + (SUM ? row : row * count + first) * WIDTH;
const Columns<SIDE, WIDTH> columns = {spare};
const device float2* roots = (const device float2*)table;

if (POWER) {
  framing.load(tile, spare, x + row * x_shape[1], window, first, frames, worker);
  FFT::transform(tile, frames, roots, worker, THREADS);
}
if (!SUM) columns.fetch(cotangents, frames);

OUTER_LOOP for (uint turn = 0; turn <= POINTS / 2; turn += THREADS) {
  const uint k = turn + worker, mirror = POINTS - k;
  if (k > POINTS / 2) break;
  const float2 root = roots[k];
  // The inverse FFT counts a bin and its mirror image both, as folding did, and divides by its size.
  const float gain = float(POINTS) * (POWER ? 2.0f : 1.0f) * (FOLDED || !k ? 2.0f : 1.0f);
  const float2 shared = SUM ? float2(cotangents[k], cotangents[mirror]) : float2(0.0f, 0.0f);
  GPU_UNROLL SIMD_LOOP
  for (int f = 0; f < FRAMES; ++f) {
    const uint at = SIDE > 1 ? f : min(uint(f), frames - 1);
    BinPair bins;
    if (POWER) {
      bins = FFT::load_bins(tile + FFT::frame(f), k, root);
      bins.low = bins.low * (gain * (SUM ? shared.x : columns.get(cotangents, at, k)));
      bins.high = bins.high * (gain * (SUM ? shared.y : columns.get(cotangents, at, mirror)));
    } else {
      bins = {columns.get_pair(cotangents, at, k) * gain, columns.get_pair(cotangents, at, mirror) * gain};
    }
    FFT::store_bins(tile + FFT::frame(f), k, bins, root);
  }
}

FFT::inverse(tile, frames, roots, worker, THREADS);
if (SIDE > 1) FFT::empty(spare, tile);

// Then the transposes of the window, the emphasis, and the removal of the trend, which is its own.
using Frame = Unwindowed<FFT, EMPHASIS, decltype(window + 0)>;
const threadgroup float* samples = SIDE > 1 ? &spare[0] : &tile[0];
if (TREND > 0) {
  for (uint turn = 0; turn < frames; turn += THREADS / LANES) {
    const uint f = turn + worker / LANES;
    const Frame frame = {samples, window, min(f, frames - 1), length, 1.0f - retained[0]};
    const Line line = fitted<TREND, 2 * POINTS, LANES>(frame, length, worker % LANES);
    if (worker % LANES == 0 && f < frames) lines[f] = line;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
for (uint f = 0; f < frames; ++f) {
  const Frame frame = {samples, window, f, length, 1.0f - retained[0]};
  device float* results = out + (row * count + first + f) * length;
  Line line = {};
  if (TREND > 0) line = lines[f];
  SIMD_LOOP for (int i = worker; i < int(length); i += THREADS) results[i] = detrended<TREND>(frame[i], line, i, length);
}
