#include "signal/spectral/trend.h"
// The moments of each tile of each row of x, as sums [rows, tiles, 2].
const uint length = x_shape[1], tiles = (length + TILE - 1) / TILE;
const size_t row = threadgroup_position_in_grid.x / tiles;
const uint first = threadgroup_position_in_grid.x % tiles * TILE, lane = thread_index_in_simdgroup;

const float2 total = moments<LANES>(x + row * length, length, first, min(uint(TILE), length - first), lane);
if (lane == 0) store2(sums + 2 * size_t(threadgroup_position_in_grid.x), total);
