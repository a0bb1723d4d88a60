#include "common/pack.h"
#include "ssm/linear_scan.h"
// Scans the middle axis of b [outer, length, inner]; a may have size 1 in the first two. A group takes
// `span` steps of its columns, RUN steps a thread at a time, starting from `initial` (zero without INITIAL) or
// from the `ends` of the span before.
// Groups: (ACROSS columns, counted through all of outer; span).
//
// SUMMARY: only reduce each span to one step, written to `extra` (a) and `h` (b).
// ADJOINT: the gradient's scan, which starts from zero and takes each factor conjugated and one step
//   late. `extra` becomes the gradient of a, from the forward pass's `states` and `initial`.

using Step = Affine<COMPLEX, WIDTH>;
threadgroup float shared[2 * WIDTH * ACROSS * THREADS / LANES];

const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const int length = b_shape[1], inner = b_shape[2], spans = (length - 1) / span + 1;
const uint packs = (inner + WIDTH - 1) / WIDTH, pack = id.x * ACROSS + worker % ACROSS;
const int row = pack / packs, column = pack % packs * WIDTH, width = row < b_shape[0] ? inner - column : 0;
const int begin = id.y * span, count = min(span, length - begin), origin = REVERSE ? length - 1 - begin : begin;
const long stride = REVERSE ? -inner : inner, a_stride = a_shape[1] > 1 ? stride : 0;
const size_t start = (size_t(row) * length + origin) * inner + column;
const size_t own_span = (size_t(row) * spans + id.y) * inner + column;
const size_t a_row = a_shape[0] > 1 ? row : 0, a_origin = a_shape[1] > 1 ? origin : 0;
const auto factors = a + (a_row * a_shape[1] + a_origin) * inner + column;
const Pack<WIDTH> given = read_pack<WIDTH>(initial + size_t(row) * inner + column, INITIAL ? width : 0);

// Everything so far, as one step from the start of the span.
Step carry = Step::identity();
if (id.y == 0 && !ADJOINT) carry.b = given;
if (id.y > 0 && !SUMMARY) carry.b = read_pack<WIDTH>(ends + own_span - inner, width);

for (int done = 0; done < count; done += THREADS / ACROSS * RUN) {
  const int first = done + worker / ACROSS * RUN;
  Step steps[RUN];
  GPU_UNROLL for (int i = 0; i < RUN; ++i) {
    const int t = first + i;
    steps[i] = Step::identity();
    if (t < count) {
      steps[i].b = read_pack<WIDTH>(b + start + t * stride, width);
      if (!ADJOINT) steps[i].a = read_pack<WIDTH>(factors + t * a_stride, width);
      if (ADJOINT && begin + t > 0) {
        steps[i].a = conjugate<COMPLEX>(read_pack<WIDTH>(factors + (t - 1) * a_stride, width));
      }
    }
  }

  Pack<WIDTH> state = carry.b;
  if (THREADS > 1) {
    Step own = steps[0], all;
    GPU_UNROLL for (int i = 1; i < RUN; ++i) own = steps[i].after(own);
    state = compose_earlier<THREADS, LANES, ACROSS>(own, all, shared, worker).apply(state);
    carry = all.after(carry);
  }
  if (SUMMARY) continue;

  GPU_UNROLL for (int i = 0; i < RUN; ++i) {
    const int t = first + i;
    if (t < count) {
      state = steps[i].apply(state);
      write_pack(h + start + t * stride, state, width);
      if (ADJOINT) {
        Pack<WIDTH> previous = given;
        if (begin + t + 1 < length) previous = read_pack<WIDTH>(states + start + (t + 1) * stride, width);
        write_pack(extra + start + t * stride, times<COMPLEX>(state, conjugate<COMPLEX>(previous)), width);
      }
    }
  }
  if (THREADS == 1) carry.b = state;
}

if (SUMMARY && worker < ACROSS) {
  write_pack(extra + own_span, carry.a, width);
  write_pack(h + own_span, carry.b, width);
}
