#include "signal/iir/varying.h"
#include "signal/iir/varying_stage.h"
// Runs every segment of x at once. A threadgroup is one SIMD group, whose lanes take HELD segments each.
//
// With SUMMARY, each starts from rest, and `extra` gets the map that it applies to the state. Otherwise each
// starts from its place in states [rows, segments + 1, 2], and `last` gets each row's final state in SciPy's
// terms. With GRADIENT, x is a cotangent and the table is the adjoint's, and `extra` gets what each segment
// adds to its coefficients' gradients, given the `input` and `output` of the forward pass.
// BACKWARDS reads all of x from its end, so that the rows come in reverse order too.
constexpr int SEGMENTS = HELD * LANES, STEP = BACKWARDS ? -1 : 1;
using Stage = Staging<COLUMNS, SEGMENTS, LANES, STEP>;

const int lane = thread_index_in_simdgroup;
const int hold = plan[0], length = plan[1], per_frame = plan[2], per_row = plan[3];
const long total = long(x_shape[0]) * per_row, first = long(threadgroup_position_in_grid.x) * SEGMENTS;
const long origin = first / per_frame * hold + first % per_frame * length;
const long offset = BACKWARDS ? long(x_shape[0]) * x_shape[1] - 1 - origin : origin;

threadgroup float stage[GRADIENT ? 3 : 1][Stage::SIZE];
threadgroup int edges[SEGMENTS + 1];
if (lane == 0) edges[0] = 0;

// A segment's coefficients lie a whole HELD apart, for the CPU to take several in one vector.
float terms[8][HELD], shears[HELD], s1[HELD], s2[HELD], sums[6][HELD];
long frames[HELD];
bool closes[HELD];
for (int k = 0; k < HELD; ++k) {
  const long segment = min(first + lane + k, total - 1), row = segment / per_row;
  const int place = int(segment - row * per_row), piece = place % per_frame;
  frames[k] = row * (per_row / per_frame) + place / per_frame;
  closes[k] = piece == per_frame - 1;
  edges[lane + k + 1] = int(frames[k] * hold + min(long(piece + 1) * length, long(hold)) - origin);
  const auto entry = table + frames[k] * TABLE_COLUMNS;
  UNROLL for (int i = 0; i < 8; ++i) terms[i][k] = entry[i];
  UNROLL for (int i = 0; i < 6; ++i) sums[i][k] = 0.0f;
  // The state arrives in the terms of the segment before.
  shears[k] = piece ? 0.0f : entry[SHEAR] - (place ? entry[SHEAR - TABLE_COLUMNS] : 0.0f);
  s1[k] = s2[k] = 0.0f;
  if (!SUMMARY) {
    const auto state = states + (segment + row) * 2;
    s1[k] = state[0];
    s2[k] = state[1] + shears[k] * s1[k];
    if (place == per_row - 1 && first + lane + k < total)
      store2(last + 2 * row, float2(state[2], state[3] - entry[SHEAR] * state[2]));
  }
}

const int span = (length + COLUMNS - 1) / COLUMNS * COLUMNS;
for (int base = 0; base < span; base += COLUMNS) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  // Zeros before a short segment leave it at rest.
  Stage::template load<SUMMARY>(stage[0], x + offset, edges, SUMMARY ? base - span : base, lane);
  if (GRADIENT) {
    Stage::template load<false>(stage[1 * GRADIENT], input + offset, edges, base, lane);
    Stage::template load<false>(stage[2 * GRADIENT], output + offset, edges, base, lane);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  GPU_UNROLL for (int j = 0; j < COLUMNS; ++j) {
    SIMD_LOOP for (int k = 0; k < HELD; ++k) {
      const Section f = {terms[0][k], terms[1][k], terms[2][k], terms[3][k], terms[4][k], terms[5][k], terms[6][k], terms[7][k]};
      const int slot = j * Stage::PITCH + lane + k;
      const float u = stage[0][slot], result = output_of(f, u, s1[k], s2[k]), of_z2 = s1[k];
      if (!SUMMARY) stage[0][slot] = result;
      advance(f, u, s1[k], s2[k]);
      if (GRADIENT) {
        // The cotangents of the output and of SciPy's two states, which b and a feed in that order.
        const float of_y = f.m1 * s1[k] + s2[k], of_z1 = s1[k];
        const float fed = stage[1 * GRADIENT][slot], fed_back = stage[2 * GRADIENT][slot];
        sums[0][k] += of_y * fed, sums[1][k] += of_z1 * fed, sums[2][k] += of_z2 * fed;
        // a0 divides the other five, so its gradient is minus the sum of each times its own.
        sums[3][k] += (u - of_y) * fed_back - result * fed;
        sums[4][k] -= of_z1 * fed_back, sums[5][k] -= of_z2 * fed_back;
      }
    }
  }
  if (!SUMMARY) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    Stage::store(stage[0], y + offset, edges, base, lane);
  }
}

for (int k = 0; (SUMMARY || GRADIENT) && k < HELD && first + lane + k < total; ++k) {
  const long segment = first + lane + k;
  const auto entry = table + frames[k] * TABLE_COLUMNS;
  if (SUMMARY) {
    const float4 across = load4(entry + (closes[k] ? ACROSS_LAST : ACROSS_SEGMENT));
    store2(extra + segment * 6, float2(bounded(across.x + across.y * shears[k]), across.y));
    store2(extra + segment * 6 + 2, float2(bounded(across.z + across.w * shears[k]), across.w));
    store2(extra + segment * 6 + 4, float2(s1[k], s2[k]));
  } else {
    device float* gradients = extra + (BACKWARDS ? total - 1 - segment : segment) * 6;
    UNROLL for (int i = 0; i < 6; ++i) gradients[i] = sums[i][k] * entry[OVER_A0];
  }
}
