// out[r, j] sums weights[p] * x[r, columns[p]] for p from starts[j] up to starts[j + 1].
// A thread reads each entry of the matrix once for ROWS rows of x.
const size_t inputs = x_shape[1], outputs = starts_shape[0] - 1;
const uint3 group = threadgroup_position_in_grid;
const size_t first = size_t(ROWS_FIRST ? group.y : group.x) * TILE;
const size_t end = first + TILE < outputs ? first + TILE : outputs;
const size_t first_row = size_t(ROWS_FIRST ? group.x : group.y) * ROWS;
const int last = min(ROWS, x_shape[0] - int(first_row)) - 1;
const auto rows = x + first_row * inputs;

for (size_t j = first + thread_position_in_threadgroup.x; j < end; j += THREADS) {
  float sums[ROWS] = {};
#if defined(__METAL_VERSION__) || defined(__CUDA_ARCH__)
#pragma unroll 4  // a GPU then waits for several entries' loads at once
#endif
  for (int p = starts[j]; p < starts[j + 1]; ++p) {
    const auto column = rows + columns[p];
    const float weight = weights[p];
    for (int r = 0; r < ROWS; ++r) sums[r] += weight * float(column[min(r, last) * inputs]);
  }
  for (int r = 0; r < ROWS; ++r) {
    if (r <= last) out[(first_row + r) * outputs + j] = T(sums[r]);
  }
}
