// out[i] = values[indices[i]], for values [rows, width]. A group copies TILE elements.
const uint width = values_shape[1];
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE, left = size_t(indices_shape[0]) * width - first;
const uint count = left < TILE ? uint(left) : TILE, phase = first % width;
const auto rows = indices + first / width;

// The CPU copies the rest of a row at a time.
for (uint i = thread_position_in_threadgroup.x; i < count;) {
  const uint column = (phase + i) % width, run = THREADS == 1 ? min(width - column, count - i) : 1;
  const auto source = values + size_t(rows[(phase + i) / width]) * width + column;
  for (uint k = 0; k < run; ++k) (out + first + i)[k] = source[k];
  i += run * THREADS;
}
