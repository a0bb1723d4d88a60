#include "signal/spectral/trend.h"
// Each row of x, less a polynomial of TERMS terms, times the window if WINDOWED, then zeros up to size[0].
// With SUMMED, sums [rows, 2] holds each row's moments. Otherwise every group finds them for itself.
constexpr int DEEP = LANES == 1 ? 1 : IN_FLIGHT;
const uint length = x_shape[1], outputs = size[0], tiles = (outputs + TILE - 1) / TILE;
const size_t row = threadgroup_position_in_grid.x / tiles;
const uint first = threadgroup_position_in_grid.x % tiles * TILE;
const int lane = thread_index_in_simdgroup;
const int count = first < length ? min(uint(TILE), length - first) : 0, end = min(uint(TILE), outputs - first);
const auto samples = x + row * length;
device float* results = out + row * outputs + first;

float pivot = 0.0f, mean = 0.0f, slope = 0.0f;
if (TERMS > 0) {
  const float2 total = SUMMED ? load2(sums + 2 * row) : moments<LANES>(samples, length, 0, length, lane);
  const float n = float(length);
  pivot = float(samples[0]);
  mean = total.x / n;
  if (length > 1) slope = 12.0f * total.y / (n - 1.0f / n);
}

SIMD_LOOP
for (int base = lane; base < count; base += DEEP * LANES) {
  float values[DEEP];
  UNROLL for (int j = 0; j < DEEP; ++j) {
    const int i = DEEP == 1 ? base : min(base + j * LANES, count - 1);
    values[j] = float((samples + first)[i]) - pivot - mean;
    if (TERMS > 1) values[j] -= slope * centred_time(first + i, length);
    if (WINDOWED) values[j] *= float((window + first)[i]);
  }
  UNROLL for (int j = 0; j < DEEP; ++j) {
    if (DEEP == 1 || base + j * LANES < count) results[base + j * LANES] = values[j];
  }
}
for (int i = count + lane; i < end; i += LANES) results[i] = 0.0f;
