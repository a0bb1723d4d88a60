#include "signal/iir/varying.h"
#include "signal/iir/varying_stage.h"
// Runs every segment of x at once. A threadgroup is one SIMD group, whose lanes take HELD segments each.
//
// With FILTER, a segment goes through section plan[4] from its place in states [rows, segments + 1, 2], and `last`
// gets each row's final state in SciPy's terms. With SUMMARY, what comes out goes on through section plan[5]
// from rest, and `maps` gets the map that it applies to that section's state.
// With GRADIENT, x is a cotangent and the table is the adjoint's, and `shares` gets what each segment adds to
// its coefficients' gradients, given the `input` and `output` of the forward pass.
// BACKWARDS reads all of x from its end, so that the rows come in reverse order too.
constexpr int SEGMENTS = HELD * LANES, STEP = BACKWARDS ? -1 : 1;
using Stage = Staging<COLUMNS, SEGMENTS, LANES, STEP>;

const int lane = thread_index_in_simdgroup;
const int hold = plan[0], length = plan[1], per_frame = plan[2], per_row = plan[3];
const int per_entry = table_shape[2] * TABLE_COLUMNS;
const auto filtering = table + plan[4] * TABLE_COLUMNS, summarised = table + plan[5] * TABLE_COLUMNS;
const long total = long(x_shape[0]) * per_row, first = long(threadgroup_position_in_grid.x) * SEGMENTS;
const long origin = first / per_frame * hold + first % per_frame * length;
const long offset = BACKWARDS ? long(x_shape[0]) * x_shape[1] - 1 - origin : origin;

threadgroup float stage[GRADIENT ? 3 : 1][Stage::SIZE];
threadgroup int edges[SEGMENTS + 1];
if (lane == 0) edges[0] = 0;

// A segment's coefficients lie a whole HELD apart, for the CPU to take several in one vector.
float terms[8][HELD], s1[HELD], s2[HELD], sums[6][HELD], next_terms[5][HELD], next1[HELD], next2[HELD];
long entries[HELD];
int places[HELD], pieces[HELD], counts[HELD];
OUTER_LOOP for (int k = 0; k < HELD; ++k) {
  const long segment = min(first + lane + k, total - 1), row = segment / per_row;
  const int place = places[k] = int(segment - row * per_row), piece = pieces[k] = place % per_frame;
  const long frame = row * (per_row / per_frame) + place / per_frame;
  counts[k] = min(length, hold - piece * length);
  edges[lane + k + 1] = int(frame * hold + piece * length + counts[k] - origin);
  entries[k] = frame * per_entry;
  if (SUMMARY) {
    UNROLL for (int i = 0; i < 5; ++i) next_terms[i][k] = summarised[entries[k] + i];
    next1[k] = next2[k] = 0.0f;
  }
  if (FILTER) {
    const auto entry = filtering + entries[k];
    const auto state = states + (segment + row) * 2;
    UNROLL for (int i = 0; i < 8; ++i) terms[i][k] = entry[i];
    UNROLL for (int i = 0; i < 6; ++i) sums[i][k] = 0.0f;
    s1[k] = state[0];
    s2[k] = state[1] + shear_on_entry(entry, per_entry, place, piece) * s1[k];
    if (place == per_row - 1 && first + lane + k < total)
      store2(last + 2 * row, float2(state[2], state[3] - entry[SHEAR] * state[2]));
  }
}

for (int base = 0; base < length; base += COLUMNS) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Stage::load(stage[0], x + offset, edges, base, lane);
  if (GRADIENT) {
    Stage::load(stage[1 * GRADIENT], input + offset, edges, base, lane);
    Stage::load(stage[2 * GRADIENT], output + offset, edges, base, lane);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  OUTER_LOOP for (int j = 0; j < COLUMNS; ++j) {
    SIMD_LOOP for (int k = 0; k < HELD; ++k) {
      const int slot = j * Stage::PITCH + lane + k;
      const float u = stage[0][slot];
      float result = u;
      if (FILTER) {
        const Section f = {terms[0][k], terms[1][k], terms[2][k], terms[3][k], terms[4][k], terms[5][k], terms[6][k], terms[7][k]};
        const float of_z2 = s1[k];
        stage[0][slot] = result = output_of(f, u, s1[k], s2[k]);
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
      if (SUMMARY) {
        const Section next = {next_terms[0][k], next_terms[1][k], next_terms[2][k], next_terms[3][k], next_terms[4][k]};
        float moved1 = next1[k], moved2 = next2[k];
        advance(next, result, moved1, moved2);
        const bool inside = base + j < counts[k];
        next1[k] = inside ? moved1 : next1[k];
        next2[k] = inside ? moved2 : next2[k];
      }
    }
  }
  if (FILTER) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    Stage::store(stage[0], y + offset, edges, base, lane);
  }
}

OUTER_LOOP for (int k = 0; k < HELD; ++k) {
  const long segment = first + lane + k;
  if (segment >= total) break;
  if (SUMMARY) {
    const auto entry = summarised + entries[k];
    const float shear = shear_on_entry(entry, per_entry, places[k], pieces[k]);
    const float4 across = load4(entry + (pieces[k] == per_frame - 1 ? ACROSS_LAST : ACROSS_SEGMENT));
    store2(maps + segment * 6, float2(bounded(across.x + across.y * shear), across.y));
    store2(maps + segment * 6 + 2, float2(bounded(across.z + across.w * shear), across.w));
    store2(maps + segment * 6 + 4, float2(next1[k], next2[k]));
  }
  if (GRADIENT) {
    device float* gradients = shares + (BACKWARDS ? total - 1 - segment : segment) * 6;
    UNROLL for (int i = 0; i < 6; ++i) gradients[i] = sums[i][k] * filtering[entries[k] + OVER_A0];
  }
}
