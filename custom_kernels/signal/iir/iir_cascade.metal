#include "common/transpose.h"
#include "signal/iir/iir_cascade.h"
// SECTIONS second-order sections in series.
//
// A threadgroup is one SIMD group. It walks a span of one row, a tile of 32 chunks of 32 samples at a
// time. For each section, all chunks run from rest side by side, a scan finds the state that each
// really starts in, and the response to that state is added. Only powers of the state matrix that were
// formed in float64 carry a state further than one chunk, so rounding does not build up.
//
// If `summaries` is [rows, spans - 1, ORDER], it holds the state that each span would leave from rest.
// Otherwise a row is one span. STAGED copies `sections` to threadgroup memory.
constexpr int ORDER = 2 * SECTIONS, HELD = SIDE / LANES;
// A row of `sections`: coefficients, a chunk's response to each state, then powers of the state matrix.
constexpr int RESPONSES = 8, POWERS = RESPONSES + 2 * SIDE, COLUMNS = POWERS + 4 * (SIDE + 1);

const int lane = thread_index_in_simdgroup;
const int length = x_shape[1];
const int spans = summaries_ndim == 3 ? summaries_shape[1] + 1 : 1;
const size_t row = threadgroup_position_in_grid.x / spans;
const int span = threadgroup_position_in_grid.x % spans;
const int tiles = (length - 1) / TILE + 1, tiles_per_span = (tiles - 1) / spans + 1;

threadgroup float stage[SIDE][SIDE + 1];
threadgroup float scan[2][2 * SIDE];  // the first halves stay zero
threadgroup float carry[ORDER];
threadgroup float4 tables[STAGED ? SECTIONS * COLUMNS / 4 : 1];
for (int i = lane; STAGED && i < SECTIONS * COLUMNS / 4; i += LANES) tables[i] = load4(sections + 4 * i);

// Each lane takes every LANES-th earlier span. leaps[k] advances a state by 2^k spans.
float start[ORDER];
UNROLL for (int i = 0; i < ORDER; ++i) start[i] = 0.0f;
const int last = span - lane;
for (int source = last % LANES; source <= last && last >= 0; source += LANES) {
  if (source >= LANES) leap<ORDER>(leaps + (LANES == 1 ? 0 : 5) * ORDER * ORDER, start);
  UNROLL for (int i = 0; i < ORDER; ++i)
    start[i] += source ? summaries[(row * (spans - 1) + source - 1) * ORDER + i] : state[row * ORDER + i];
}
for (int k = 0; (1 << k) < LANES && (1 << k) <= span; ++k)
  if (lane >> k & 1) leap<ORDER>(leaps + k * ORDER * ORDER, start);
UNROLL for (int i = 0; i < ORDER; ++i) {
  const float total = simd_sum(start[i]);
  if (lane == 0) carry[i] = total;
}
for (int c = lane; c < SIDE; c += LANES) scan[0][c] = scan[1][c] = 0.0f;

const float level_in = levels[2 * row], level_out = levels[2 * row + 1];
constexpr int STEP = REVERSE ? -1 : 1;
const int end = min(tiles, (span + 1) * tiles_per_span);
for (int tile = span * tiles_per_span; tile < end; ++tile) {
  const int count = min(TILE, length - tile * TILE);
  const size_t origin = row * length + (REVERSE ? length - 1 - tile * TILE : tile * TILE);
  const auto source = x + origin;
  if (count == TILE) {
    OUTER_LOOP for (int c = 0; c < SIDE; ++c)
      SIMD_LOOP for (int k = 0; k < HELD; ++k)
        stage[c][lane + k] = (source + STEP * lane)[STEP * (c * SIDE + k)] - level_in;
  } else {
    OUTER_LOOP for (int c = 0; c < SIDE; ++c)
      SIMD_LOOP for (int k = lane; k < lane + HELD; ++k)
        stage[c][k] = c * SIDE + k < count ? source[STEP * (c * SIDE + k)] - level_in : 0.0f;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float u[SIDE][HELD];  // u[j][k] is sample j of chunk lane + k
  copy_transposed<HELD, SIDE>(&u[0][0], HELD, &stage[lane][0], SIDE + 1);

  // The row ends `tail` samples into one chunk, whose lane reports the final state.
  const int final_chunk = (count - 1) / SIDE, tail = count - final_chunk * SIDE;
  const bool reports = tile == tiles - 1 && final_chunk / HELD == lane;

  for (int section = 0; section < SECTIONS; ++section) {
    const auto table = Either<STAGED>::of((const threadgroup float*)tables, sections) + section * COLUMNS;
    const Section f = {table[0], table[1], table[2], table[3], table[4], table[5], table[6], table[7]};
    const float carried1 = carry[2 * section], carried2 = carry[2 * section + 1];

    float final1 = 0.0f, final2 = 0.0f;
    if (reports) {
      GPU_UNROLL for (int j = 0; j < SIDE; ++j) {
        const float input = u[j][final_chunk % HELD];
        if (j < tail) advance(f, input, final1, final2);
      }
    }

    float s1[HELD], s2[HELD];
    for (int k = 0; k < HELD; ++k) s1[k] = s2[k] = 0.0f;
    GPU_UNROLL for (int j = 0; j < SIDE; ++j) {
      SIMD_LOOP for (int k = 0; k < HELD; ++k) {
        const float input = u[j][k];
        u[j][k] = output_of(f, input, s1[k], s2[k]);
        advance(f, input, s1[k], s2[k]);
      }
    }

    // The state matrix to the power of k chunks is [[p, q], [r, s]], and these are tables of the four.
    const auto p = table + POWERS, q = p + SIDE + 1, r = q + SIDE + 1, s = r + SIDE + 1;
    UNROLL for (int reach = 1; reach <= SIDE; reach *= 2) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (int k = 0; k < HELD; ++k) scan[0][SIDE + lane + k] = s1[k], scan[1][SIDE + lane + k] = s2[k];
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (reach == SIDE) break;
      SIMD_LOOP for (int k = 0; k < HELD; ++k) {
        const float earlier1 = scan[0][SIDE + lane + k - reach], earlier2 = scan[1][SIDE + lane + k - reach];
        s1[k] += p[reach] * earlier1 + q[reach] * earlier2;
        s2[k] += r[reach] * earlier1 + s[reach] * earlier2;
      }
    }
    if (lane == LANES - 1) {
      carry[2 * section] = s1[HELD - 1] + (p[SIDE] * carried1 + q[SIDE] * carried2);
      carry[2 * section + 1] = s2[HELD - 1] + (r[SIDE] * carried1 + s[SIDE] * carried2);
    }
    SIMD_LOOP for (int k = 0; k < HELD; ++k) {
      const int c = lane + k;
      s1[k] = scan[0][SIDE + c - 1] + (p[c] * carried1 + q[c] * carried2);
      s2[k] = scan[1][SIDE + c - 1] + (r[c] * carried1 + s[c] * carried2);
    }

    GPU_UNROLL for (int j = 0; j < SIDE; j += 2) {
      const float4 response =
          STAGED ? tables[(section * COLUMNS + RESPONSES + 2 * j) / 4] : load4(table + RESPONSES + 2 * j);
      SIMD_LOOP for (int k = 0; k < HELD; ++k) {
        u[j][k] = response.x * s1[k] + (response.y * s2[k] + u[j][k]);
        u[j + 1][k] = response.z * s1[k] + (response.w * s2[k] + u[j + 1][k]);
      }
    }

    if (reports) {
      float free1 = s1[final_chunk % HELD], free2 = s2[final_chunk % HELD];
      for (int j = 0; j < tail; ++j) advance(f, 0.0f, free1, free2);
      state_out[row * ORDER + 2 * section] = final1 + free1;
      state_out[row * ORDER + 2 * section + 1] = final2 + free2;
    }
  }

  copy_transposed<SIDE, HELD>(&stage[lane][0], SIDE + 1, &u[0][0], HELD);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const auto result = y + origin;
  if (count == TILE) {
    OUTER_LOOP for (int c = 0; c < SIDE; ++c)
      SIMD_LOOP for (int k = 0; k < HELD; ++k)
        (result + STEP * lane)[STEP * (c * SIDE + k)] = stage[c][lane + k] + level_out;
  } else {
    for (int c = 0; c <= final_chunk; ++c)
      for (int k = lane; k < min(SIDE, count - c * SIDE); k += LANES) result[STEP * (c * SIDE + k)] = stage[c][k] + level_out;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
