#include "common/pack.h"
#include "ssm/selective_chunk.h"
// Recomputes a chunk's states, then walks back through them. Sums over channels and chunks are left
// in parts: dmixers is [batch, SIMD group, chunk, N, b or c, STEPS], da [batch, chunk, N, channels]
// and dd [batch, chunk, channels].

using Channels = Pack<WIDTH>;
const uint3 id = threadgroup_position_in_grid;
const uint worker = id.x * THREADS + thread_index_in_threadgroup, lane = worker % LANES;
const SelectiveChunk<WIDTH, STEPS> chunk(id, worker * WIDTH, dt_shape[1], D ? D : dt_shape[2], N ? N : a_shape[1]);
const int simd_groups = (chunk.tokens.channels + LANES * WIDTH - 1) / (LANES * WIDTH);
if (int(worker / LANES) >= simd_groups) return;
const size_t share = (size_t(id.z) * simd_groups + worker / LANES) * chunk.chunks + chunk.index;

Channels steps[STEPS], drive[STEPS], dout[STEPS], ddrive[STEPS] = {}, dsteps[STEPS] = {};
GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
  steps[t] = chunk.tokens.read(dt, t);
  drive[t] = steps[t] * chunk.tokens.read(x, t);
  dout[t] = chunk.tokens.read(dy, t);
}

for (int n = 0; n < chunk.size; ++n) {
  const Channels rate = chunk.rate(a, n);
  Channels h = chunk.entering(initial, ends, n, false), dh = chunk.entering(dlast, dends, n, true);
  Channels decayed[STEPS], drate = {};
  float dmixer[2 * STEPS];
  GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
    decayed[t] = exponential(rate * steps[t]) * h;
    h = decayed[t] + chunk.mixer(b, t, n) * drive[t];
    dmixer[STEPS + t] = total_of(dout[t] * h);
  }
  GPU_UNROLL for (int t = STEPS - 1; t >= 0; --t) {
    dh = dh + chunk.mixer(c, t, n) * dout[t];
    dmixer[t] = total_of(dh * drive[t]);
    ddrive[t] = ddrive[t] + chunk.mixer(b, t, n) * dh;
    const Channels dexponent = dh * decayed[t];
    dsteps[t] = dsteps[t] + rate * dexponent;
    drate = drate + steps[t] * dexponent;
    dh = exponential(rate * steps[t]) * dh;
  }
  scatter_totals<LANES>(dmixer, lane);
  GPU_UNROLL for (int i = 0; i < 2 * STEPS / LANES; ++i) {
    dmixers[(share * chunk.size + n) * 2 * STEPS + i * LANES + lane] = dmixer[i];
  }
  write_pack(da + chunk.in_chunk(chunk.index, n), drate, chunk.tokens.width());
  if (chunk.is_first(false)) chunk.write_state(dinitial, n, dh);
}

const Channels skip = read_pack<WIDTH>(d + chunk.tokens.channel, chunk.tokens.width());
Channels dskip = {};
GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
  const Channels input = chunk.tokens.read(x, t);
  chunk.tokens.write(dx, t, steps[t] * ddrive[t] + skip * dout[t]);
  chunk.tokens.write(ddt, t, input * ddrive[t] + dsteps[t]);
  dskip = dskip + input * dout[t];
}
Strip<WIDTH>(id.z, chunk.index, chunk.chunks, chunk.tokens.channel, chunk.tokens.channels).write(dd, 0, dskip);
