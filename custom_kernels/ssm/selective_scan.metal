#include "common/pack.h"
#include "ssm/selective_chunk.h"
// Each chunk's outputs, from the state that the chunk before it ended with.

using Channels = Pack<WIDTH>;
const uint3 id = threadgroup_position_in_grid;
const SelectiveChunk<WIDTH, STEPS> chunk(
    id, (id.x * THREADS + thread_index_in_threadgroup) * WIDTH, dt_shape[1], D ? D : dt_shape[2], N ? N : a_shape[1]);

const Channels skip = read_pack<WIDTH>(d + chunk.tokens.channel, chunk.tokens.width());
Channels steps[STEPS], drive[STEPS], out[STEPS];
GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
  const Channels input = chunk.tokens.read(x, t);
  steps[t] = chunk.tokens.read(dt, t);
  drive[t] = steps[t] * input;
  out[t] = skip * input;
}

for (int n = 0; n < chunk.size; ++n) {
  const Channels rate = chunk.rate(a, n);
  Channels h = chunk.entering(initial, ends, n, false);
  GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
    h = exponential(rate * steps[t]) * h + chunk.mixer(b, t, n) * drive[t];
    out[t] = out[t] + chunk.mixer(c, t, n) * h;
  }
  if (chunk.is_first(true)) chunk.write_state(last, n, h);
}
GPU_UNROLL for (int t = 0; t < STEPS; ++t) chunk.tokens.write(y, t, out[t]);
