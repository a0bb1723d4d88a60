#include "common/complex.h"
// Each complex row of x [rows, 2n] times the table's values, as far as both go; then zeros, up to size[0] values.
// With REAL, x is [rows, n] and there is no table.
const uint outputs = size[0], given = REAL ? x_shape[1] : min(x_shape[1], table_shape[0]) / 2;
const uint tiles = (outputs + TILE - 1) / TILE, first = threadgroup_position_in_grid.x % tiles * TILE;
const size_t row = threadgroup_position_in_grid.x / tiles;
const int end = min(uint(TILE), outputs - first), count = first < given ? min(uint(end), given - first) : 0;
const int worker = thread_position_in_threadgroup.x;
const auto values = x + row * x_shape[1] + size_t(first) * (REAL ? 1 : 2);
device float* results = out + (row * outputs + first) * 2;

SIMD_LOOP for (int i = worker; i < count; i += THREADS) {
  if (REAL) store2(results + 2 * i, float2(float(values[i]), 0.0f));
  else store2(results + 2 * i, complex_product(load2(values + 2 * i), load2(table + 2 * size_t(first) + 2 * i)));
}
for (int i = 2 * count + worker; i < 2 * end; i += THREADS) results[i] = 0.0f;
