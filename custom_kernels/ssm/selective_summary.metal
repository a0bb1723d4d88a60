#include "common/pack.h"
#include "ssm/selective_chunk.h"
// Reduces each chunk to one step, h -> kept * h + added; the first chunk's `added` includes `initial`.
// Going forwards `inputs` and `mixers` are x and b; for the gradient (REVERSE), dy and c.

using Channels = Pack<WIDTH>;
const uint3 id = threadgroup_position_in_grid;
const SelectiveChunk<WIDTH, STEPS> chunk(
    id, (id.x * THREADS + thread_index_in_threadgroup) * WIDTH, dt_shape[1], D ? D : dt_shape[2], N ? N : a_shape[1]);

Channels steps[STEPS], drive[STEPS], elapsed = {};
GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
  steps[t] = chunk.tokens.read(dt, t);
  drive[t] = chunk.tokens.read(inputs, t);
  if (!REVERSE) drive[t] = drive[t] * steps[t];
  elapsed = elapsed + steps[t];
}

for (int n = 0; n < chunk.size; ++n) {
  const Channels rate = chunk.rate(a, n);
  Channels h = {};
  if (chunk.is_first(REVERSE)) h = chunk.read_state(initial, n);
  GPU_UNROLL for (int i = 0; i < STEPS; ++i) {
    const int t = REVERSE ? STEPS - 1 - i : i;
    const Channels decay = exponential(rate * steps[t]), input = chunk.mixer(mixers, t, n) * drive[t];
    h = REVERSE ? decay * (h + input) : decay * h + input;
  }
  write_pack(kept + chunk.in_chunk(chunk.index, n), exponential(rate * elapsed), chunk.tokens.width());
  write_pack(added + chunk.in_chunk(chunk.index, n), h, chunk.tokens.width());
}
