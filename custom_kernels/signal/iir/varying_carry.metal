#include "signal/iir/varying.h"
// Carries a state of two through maps [rows, count, 6], each a matrix row by row and then what it adds.
// A thread takes a run of `span[0]` maps. With SUMMARY it writes the one map that does what they all do.
// Otherwise it starts from starts [rows, at least runs, 2], and writes the state before each map and after
// the last: out is [rows, count + 1, 2].
const int count = maps_shape[1], length = span[0], runs = (count - 1) / length + 1;
const long first = long(threadgroup_position_in_grid.x) * TILE, end = min(first + TILE, long(maps_shape[0]) * runs);

for (long item = first + thread_position_in_threadgroup.x; item < end; item += THREADS) {
  const long row = item / runs;
  const int run = int(item % runs), begin = run * length, steps = min(length, count - begin);
  const auto mine = maps + (row * count + begin) * 6;
  device float* results = out + (SUMMARY ? item * 6 : (row * (count + 1) + begin) * 2);
  float2 state = SUMMARY ? float2(0.0f) : load2(starts + (row * starts_shape[1] + run) * 2);
  float2 upper = float2(1.0f, 0.0f), lower = float2(0.0f, 1.0f);
  // A GPU's loads are slow, so several are issued before the first is used.
  constexpr int BATCH = LANES == 1 ? 1 : 8;
  for (long base = 0; base < steps; base += BATCH) {
    float2 loaded[BATCH][3];
    UNROLL for (int i = 0; i < BATCH; ++i)
      UNROLL for (int k = 0; k < 3; ++k) loaded[i][k] = load2(mine + min(base + i, long(steps - 1)) * 6 + 2 * k);
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (base + i >= steps) break;
      const float2 top = loaded[i][0], bottom = loaded[i][1], added = loaded[i][2];
      if (SUMMARY) {
        const float2 above = top.x * upper + top.y * lower, below = bottom.x * upper + bottom.y * lower;
        upper = float2(bounded(above.x), bounded(above.y));
        lower = float2(bounded(below.x), bounded(below.y));
      } else {
        store2(results + (base + i) * 2, state);
      }
      state = float2(top.x * state.x + (top.y * state.y + added.x), bottom.x * state.x + (bottom.y * state.y + added.y));
    }
  }
  if (SUMMARY) {
    store2(results, upper);
    store2(results + 2, lower);
    store2(results + 4, state);
  } else if (run == runs - 1) {
    store2(results + long(steps) * 2, state);
  }
}
