// Moves COLUMNS samples of each of SEGMENTS adjacent segments between memory, where a segment's samples are
// neighbours, and threadgroup memory, where the segments are. Segment i lies from edges[i] to edges[i + 1].
template <int COLUMNS, int SEGMENTS, int LANES, int STEP>
struct Staging {
  enum : int { PITCH = SEGMENTS + (LANES > 1), SIZE = COLUMNS * PITCH };

  // Samples `base` on from each segment's start, or from its end if FROM_END. Those outside it are zero.
  template <bool FROM_END, typename Pointer>
  static METAL_FUNC void load(threadgroup float* stage, Pointer source, const threadgroup int* edges, int base, int lane) {
    if constexpr (LANES == 1) {
      for (int i = 0; i < SEGMENTS; ++i) {
        const int first = edges[i + FROM_END] + base, begin = edges[i], end = edges[i + 1];
        if (first >= begin && first + COLUMNS <= end) {
          UNROLL for (int j = 0; j < COLUMNS; ++j) stage[j * PITCH + i] = (source + STEP * first)[STEP * j];
        } else {
          for (int at = first; at < first + COLUMNS; ++at)
            stage[(at - first) * PITCH + i] = at >= begin && at < end ? source[STEP * at] : 0.0f;
        }
      }
    } else {
      // Loading them all before storing any keeps the loads in flight together.
      float loaded[COLUMNS];
      const int j = lane % COLUMNS;
      UNROLL for (int turn = 0; turn < COLUMNS; ++turn) {
        const int i = turn * (LANES / COLUMNS) + lane / COLUMNS, at = edges[i + FROM_END] + base + j;
        loaded[turn] = (FROM_END ? at >= edges[i] : at < edges[i + 1]) ? source[STEP * at] : 0.0f;
      }
      UNROLL for (int turn = 0; turn < COLUMNS; ++turn)
        stage[j * PITCH + turn * (LANES / COLUMNS) + lane / COLUMNS] = loaded[turn];
    }
  }

  static METAL_FUNC void store(const threadgroup float* stage, device float* result, const threadgroup int* edges, int base, int lane) {
    if constexpr (LANES == 1) {
      for (int i = 0; i < SEGMENTS; ++i) {
        const int first = edges[i] + base, count = edges[i + 1] - first;
        if (count >= COLUMNS) {
          UNROLL for (int j = 0; j < COLUMNS; ++j) (result + STEP * first)[STEP * j] = stage[j * PITCH + i];
        } else {
          for (int j = 0; j < count; ++j) result[STEP * (first + j)] = stage[j * PITCH + i];
        }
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
