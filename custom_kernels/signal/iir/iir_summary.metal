#include "signal/iir/iir_cascade.h"
// The state that each span of a row but the last would leave, if the cascade entered it at rest.
//
// That state is a weighted sum of the span's samples. A threadgroup is one SIMD group, and keeps a sum
// for each place in a chunk, so that neighbouring lanes read neighbouring samples and share weights.
//   weights [ORDER / 2, SIDE, 2]    what the last sample of each chunk adds to the state at its tile's end
//   across [SIDE + 1, ORDER, ORDER] advances a state from each place to its chunk's end, then by a tile
constexpr int ORDER = 2 * SECTIONS, HELD = SIDE / LANES, STEP = REVERSE ? -1 : 1;

const int lane = thread_index_in_simdgroup;
const int length = x_shape[1], summarised = threadgroups_per_grid.x;
const size_t row = threadgroup_position_in_grid.y;
const int span = threadgroup_position_in_grid.x;
const int tiles_per_span = (length - 1) / TILE / (summarised + 1) + 1;

threadgroup float4 table[SECTIONS][SIDE / 2];
for (int i = lane; i < SECTIONS * SIDE / 2; i += LANES)
  table[i / (SIDE / 2)][i % (SIDE / 2)] = load4(weights + 4 * i);

float sums[ORDER][HELD];
UNROLL for (int i = 0; i < ORDER; ++i)
  for (int k = 0; k < HELD; ++k) sums[i][k] = 0.0f;

const float level = levels[2 * row];
for (int tile = span * tiles_per_span; tile < (span + 1) * tiles_per_span; ++tile) {
  const auto source = x + row * length + (REVERSE ? length - 1 - tile * TILE : tile * TILE) + STEP * lane;
  float u[SIDE][HELD];
  OUTER_LOOP for (int c = 0; c < SIDE; ++c)
    SIMD_LOOP for (int k = 0; k < HELD; ++k) u[c][k] = source[STEP * (c * SIDE + k)] - level;
  // Inside the loop, this also keeps compilers from holding the whole table in registers.
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // From the last section back, since none depends on a later one.
  GPU_UNROLL for (int i = ORDER - 2; i >= 0; i -= 2) {
    float first[HELD], second[HELD];
    for (int k = 0; k < HELD; ++k) first[k] = second[k] = 0.0f;
    GPU_UNROLL for (int c = 0; c < SIDE; c += 2) {
      const float4 w = table[i / 2][c / 2];
      SIMD_LOOP for (int k = 0; k < HELD; ++k) {
        first[k] = w.z * u[c + 1][k] + (w.x * u[c][k] + first[k]);
        second[k] = w.w * u[c + 1][k] + (w.y * u[c][k] + second[k]);
      }
    }
    const auto rows = across + (SIDE * ORDER + i) * ORDER;
    GPU_UNROLL for (int j = 0; j < i + 2; ++j)
      SIMD_LOOP for (int k = 0; k < HELD; ++k)
        first[k] += rows[j] * sums[j][k], second[k] += rows[ORDER + j] * sums[j][k];
    for (int k = 0; k < HELD; ++k) sums[i][k] = first[k], sums[i + 1][k] = second[k];
  }
}

float total[ORDER];
UNROLL for (int i = 0; i < ORDER; ++i) total[i] = 0.0f;
for (int k = 0; k < HELD; ++k) {
  float part[ORDER];
  UNROLL for (int i = 0; i < ORDER; ++i) part[i] = sums[i][k];
  leap<ORDER>(across + (lane + k) * ORDER * ORDER, part);
  UNROLL for (int i = 0; i < ORDER; ++i) total[i] += part[i];
}
UNROLL for (int i = 0; i < ORDER; ++i) {
  const float sum = simd_sum(total[i]);
  if (lane == 0) summaries[(row * summarised + span) * ORDER + i] = sum;
}
