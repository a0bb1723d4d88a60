// out[r, t] sums what frames [rows, count, width], laid `hop` apart and each multiplied by the window,
// hold at position t. A window shorter than a frame drops the rest of it.
// INVERT divides by the summed squares of the window, which undoes windowing, and multiplies by gain[0].
// TRIMMED leaves out the first half window.
const uint count = frames_shape[1], width = frames_shape[2], length = window_shape[0];
const uint step = geometry[0], outputs = geometry[1], start = TRIMMED ? length / 2 : 0;
const size_t row = threadgroup_position_in_grid.y;
const auto row_frames = frames + row * count * width;
const uint first = threadgroup_position_in_grid.x * TILE, end = min(first + TILE, outputs);

for (uint t = first + thread_position_in_threadgroup.x; t < end; t += THREADS) {
  const uint position = t + start, latest = min(position / step, count - 1);
  float sum = 0.0f, energy = 0.0f;
  uint i = position - latest * step;
  for (int f = latest; f >= 0 && i < length; --f, i += step) {
    sum += window[i] * float(row_frames[size_t(f) * width + i]);
    energy += window[i] * window[i];
  }
  out[row * outputs + t] = INVERT ? gain[0] * (energy > 1e-10f ? sum / energy : sum) : sum;
}
