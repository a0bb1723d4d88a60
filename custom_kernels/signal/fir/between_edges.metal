// Each row of y is that of `first`, then the correlation of x's with at most MOST_TAPS taps, then that of
// `last`. The correlation's output i reads the samples from i - lead[0] on. A group makes TILE outputs, and a
// thread runs of EACH, so that it reads each sample once for all of them.
const int worker = thread_position_in_threadgroup.x, length = x_shape[1], count = taps_shape[0];
const int tiles = (length - 1) / TILE + 1, edge = first_shape[1];
const size_t row = threadgroup_position_in_grid.x / tiles;
const long start = long(threadgroup_position_in_grid.x % tiles) * TILE, origin = start - long(lead[0]);

threadgroup float samples[TILE + MOST_TAPS + EACH], weights[MOST_TAPS], results[TILE];
const auto source = x + row * length;
for (int i = worker; i < count; i += THREADS) weights[i] = taps[i];
GPU_UNROLL for (int turn = 0; turn < TILE + MOST_TAPS + EACH; turn += THREADS) {
  const int i = turn + worker;
  if (i < TILE + count + EACH) samples[i] = origin + i >= 0 && origin + i < length ? source[origin + i] : 0.0f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int run = worker * EACH; run < TILE; run += THREADS * EACH) {
  float sums[EACH];
  UNROLL for (int e = 0; e < EACH; ++e) sums[e] = 0.0f;
  constexpr int STRIDE = LANES == 1 ? 1 : EACH;
  for (int base = 0; base < count; base += STRIDE) {
    float window[EACH + STRIDE - 1];
    UNROLL for (int e = 0; e < EACH + STRIDE - 1; ++e) window[e] = samples[run + base + e];
    UNROLL for (int k = 0; k < STRIDE; ++k) {
      if (base + k >= count) break;
      UNROLL for (int e = 0; e < EACH; ++e) sums[e] += weights[base + k] * window[k + e];
    }
  }
  UNROLL for (int e = 0; e < EACH; ++e) results[run + e] = sums[e];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const long tail = length - edge;
if (start >= edge && start + TILE <= tail) {
  GPU_UNROLL for (int turn = 0; turn < TILE; turn += THREADS) (y + row * length + start)[turn + worker] = results[turn + worker];
} else {
  for (long at = start + worker; at < min(start + TILE, long(length)); at += THREADS)
    y[row * length + at] = at < edge ? first[row * edge + at] : at < tail ? results[at - start] : last[row * edge + at - tail];
}
