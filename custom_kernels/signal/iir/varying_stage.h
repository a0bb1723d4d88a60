#include "common/transpose.h"
// Moves COLUMNS samples of each of SEGMENTS adjacent segments between memory, where a segment's samples are
// neighbours, and threadgroup memory, where the segments are. Segment i lies from edges[i] to edges[i + 1].
template <int COLUMNS, int SEGMENTS, int LANES, int STEP>
struct Staging {
  enum : int { PITCH = SEGMENTS + (LANES > 1), SIZE = COLUMNS * PITCH };

  // Samples `base` on from each segment's start. Those past its end are zero.
  template <typename Pointer>
  static METAL_FUNC void load(threadgroup float* stage, Pointer source, const threadgroup int* edges, int base, int lane) {
    if constexpr (LANES == 1) {
      float runs[SEGMENTS * COLUMNS];
      OUTER_LOOP for (int i = 0; i < SEGMENTS; ++i) {
        const auto run = source + STEP * long(edges[i] + base);
        const int count = edges[i + 1] - edges[i] - base;
        if (count >= COLUMNS) SIMD_LOOP for (int j = 0; j < COLUMNS; ++j) runs[i * COLUMNS + j] = run[STEP * j];
        else SIMD_LOOP for (int j = 0; j < COLUMNS; ++j) runs[i * COLUMNS + j] = j < count ? run[STEP * j] : 0.0f;
      }
      copy_transposed<SEGMENTS, COLUMNS>(stage, PITCH, &runs[0], COLUMNS);
    } else {
      // Loading them all before storing any keeps the loads in flight together.
      float loaded[COLUMNS];
      const int j = lane % COLUMNS;
      UNROLL for (int turn = 0; turn < COLUMNS; ++turn) {
        const int i = turn * (LANES / COLUMNS) + lane / COLUMNS, at = edges[i] + base + j;
        loaded[turn] = at < edges[i + 1] ? source[STEP * at] : 0.0f;
      }
      UNROLL for (int turn = 0; turn < COLUMNS; ++turn)
        stage[j * PITCH + turn * (LANES / COLUMNS) + lane / COLUMNS] = loaded[turn];
    }
  }

  static METAL_FUNC void store(const threadgroup float* stage, device float* result, const threadgroup int* edges, int base, int lane) {
    if constexpr (LANES == 1) {
      float runs[SEGMENTS * COLUMNS];
      copy_transposed<COLUMNS, SEGMENTS>(&runs[0], COLUMNS, stage, PITCH);
      OUTER_LOOP for (int i = 0; i < SEGMENTS; ++i) {
        device float* run = result + STEP * long(edges[i] + base);
        const int count = edges[i + 1] - edges[i] - base;
        if (count >= COLUMNS) SIMD_LOOP for (int j = 0; j < COLUMNS; ++j) run[STEP * j] = runs[i * COLUMNS + j];
        else for (int j = 0; j < count; ++j) run[STEP * j] = runs[i * COLUMNS + j];
      }
    } else {
      const int j = lane % COLUMNS;
      UNROLL for (int turn = 0; turn < COLUMNS; ++turn) {
        const int i = turn * (LANES / COLUMNS) + lane / COLUMNS, at = edges[i] + base + j;
        if (at < edges[i + 1]) result[STEP * at] = stage[j * PITCH + i];
      }
    }
  }
};
