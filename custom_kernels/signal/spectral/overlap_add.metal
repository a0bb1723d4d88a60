// out[r, t] sums what the first geometry[2] samples of frames [rows, count, width], laid `step` apart, hold at
// position t. If WINDOWED, each frame is first multiplied by the window.
// INVERT divides by the summed squares of the window, which undoes windowing, and multiplies by gain[0].
// TRIMMED leaves out the first half window.
const uint count = frames_shape[1], width = frames_shape[2];
const uint step = geometry[0], outputs = geometry[1], length = geometry[2], start = TRIMMED ? length / 2 : 0;
const size_t row = threadgroup_position_in_grid.y;
const auto row_frames = frames + row * count * width;
const uint first = threadgroup_position_in_grid.x * TILE, end = min(first + TILE, outputs);

// A GPU's thread gathers the terms of one output. The CPU adds a frame at a time to all of the tile's.
float sums[THREADS == 1 ? TILE : 1] = {}, energies[THREADS == 1 && INVERT ? TILE : 1] = {};
if (THREADS == 1) {
  const long from = long(first) + start, to = long(end) + start;
  for (long f = min((to - 1) / step, long(count) - 1); f >= 0 && f * step + length > from; --f) {
    const long begin = max(from, f * step), terms = min(to, f * step + length) - begin, skipped = begin - f * step;
    SIMD_LOOP for (long i = 0; i < terms; ++i) {
      const float weight = WINDOWED ? window[skipped + i] : 1.0f;
      sums[begin - from + i] += weight * float(row_frames[f * width + skipped + i]);
      if (INVERT) energies[begin - from + i] += weight * weight;
    }
  }
}

SIMD_LOOP for (int place = thread_position_in_threadgroup.x; place < int(end - first); place += THREADS) {
  float sum = sums[THREADS == 1 ? place : 0], energy = energies[THREADS == 1 && INVERT ? place : 0];
  if (THREADS > 1) {
    const uint position = first + place + start, latest = min(position / step, count - 1);
    uint i = position - latest * step;
    for (int f = latest; f >= 0 && i < length; --f, i += step) {
      const float weight = WINDOWED ? window[i] : 1.0f;
      sum += weight * float(row_frames[size_t(f) * width + i]);
      energy += weight * weight;
    }
  }
  (out + row * outputs + first)[place] = INVERT ? gain[0] * (sum / (energy > 1e-10f ? energy : 1.0f)) : sum;
}
