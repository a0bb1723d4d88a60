#include "common/double_float.h"
// out = state @ (matrix[0] + matrix[1]). The terms cancel, so they are summed in double floats.
const int inputs = matrix_shape[1], outputs = matrix_shape[2];
const long first = long(threadgroup_position_in_grid.x) * TILE, end = min(first + TILE, long(state_shape[0]) * outputs);

for (long item = first + thread_position_in_threadgroup.x; item < end; item += THREADS) {
  const long row = item / outputs, column = item % outputs;
  DoubleFloat sum = exactly(0.0f);
  for (long i = 0; i < inputs; ++i) {
    const DoubleFloat weight = {matrix[i * outputs + column], matrix[(inputs + i) * outputs + column]};
    sum = sum + weight * exactly(state[row * inputs + i]);
  }
  out[item] = sum.high;
}
