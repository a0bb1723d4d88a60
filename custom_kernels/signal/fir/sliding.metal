#include "common/aligned.h"
// Correlates each row of x with at most MOST_TAPS taps. A group makes TILE outputs, and a thread runs of EACH, so
// that it reads each sample once for all of them. Output i reads the samples from i - lead on.
//
// With EDGES, the outputs at each end are instead the product of the samples there with edges [2, samples, outputs].
constexpr int STRIDE = LANES == 1 ? 1 : 12;  // taps that a thread holds at once
constexpr int MOST_WEIGHTS = MOST_TAPS + STRIDE - 1;
const int worker = thread_position_in_threadgroup.x, length = x_shape[1], count = taps_shape[0];
const int size = plan[0], lead = plan[1], tiles = (size - 1) / TILE + 1;
const size_t row = threadgroup_position_in_grid.x / tiles;
const long start = long(threadgroup_position_in_grid.x % tiles) * TILE, origin = start - lead;

threadgroup float samples[TILE + MOST_WEIGHTS], results[TILE];
threadgroup float4 quartets[(MOST_WEIGHTS + 3) / 4];
threadgroup float* weights = (threadgroup float*)quartets;
const auto source = x + row * length;
for (int i = worker; i < count + STRIDE - 1; i += THREADS) weights[i] = i < count ? taps[i] : 0.0f;
if (origin >= 0 && origin + TILE + MOST_WEIGHTS <= length) {
  GPU_UNROLL for (int turn = 0; turn < TILE; turn += THREADS) samples[turn + worker] = (source + origin)[turn + worker];
  for (int i = TILE + worker; i < TILE + count + STRIDE - 1; i += THREADS) samples[i] = (source + origin)[i];
} else {
  GPU_UNROLL for (int turn = 0; turn < TILE + MOST_WEIGHTS; turn += THREADS) {
    const int i = turn + worker;
    if (i < TILE + count + STRIDE - 1) samples[i] = origin + i >= 0 && origin + i < length ? source[origin + i] : 0.0f;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int run = worker * EACH; run < TILE && start + run < size; run += THREADS * EACH) {
  float sums[EACH];
  UNROLL for (int e = 0; e < EACH; ++e) sums[e] = 0.0f;
  for (int base = 0; base < count; base += STRIDE) {
    float window[EACH + STRIDE - 1], held[STRIDE];
    UNROLL for (int e = 0; e < EACH + STRIDE - 1; ++e) window[e] = samples[run + base + e];
    read_aligned<STRIDE>(held, weights + base);
    // Zero times NaN is NaN, so the zeros after the taps are not used.
    UNROLL for (int k = 0; k < STRIDE; ++k) {
      if (base + k >= count) break;
      UNROLL for (int e = 0; e < EACH; ++e) sums[e] += held[k] * window[k + e];
    }
  }
  UNROLL for (int e = 0; e < EACH; ++e) results[run + e] = sums[e];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int edge = EDGES ? edges_shape[2] : 0, reach = EDGES ? edges_shape[1] : 0, tail = size - edge;
const auto target = y + row * size + start;
if (start >= edge && start + TILE <= tail) {
  GPU_UNROLL for (int turn = 0; turn < TILE; turn += THREADS) target[turn + worker] = results[turn + worker];
  return;
}
for (int i = worker; i < min(long(TILE), size - start); i += THREADS) {
  const int at = start + i;
  float sum = results[i];
  if (at < edge || at >= tail) {
    const auto column = edges + (at < edge ? at : reach * edge + at - tail);
    const auto near = source + (at < edge ? 0 : length - reach);
    sum = 0.0f;
    for (int w = 0; w < reach; ++w) sum += column[w * edge] * near[w];
  }
  target[i] = sum;
}
