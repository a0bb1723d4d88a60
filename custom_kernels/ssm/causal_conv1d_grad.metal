#include "common/pack.h"
#include "ssm/causal_conv1d.h"
// A thread finds the gradient of STEPS entries of the sequence (state, then input), which takes the
// outputs from TAPS - 1 earlier on. dfilter is [batch, run, TAPS + 1, channels]: parts of the
// gradients of the weight and, last, the bias.

using Channels = Pack<WIDTH>;
constexpr int LEAD = TAPS - 1;
const uint3 id = threadgroup_position_in_grid;
const int length = x_shape[1], channels = D ? D : x_shape[2], first = id.y * STEPS;
const int channel = (id.x * THREADS + thread_index_in_threadgroup) * WIDTH;
const CausalFilter<WIDTH, TAPS> causal(weight, bias, id.z, first, length, channel, channels);

Channels window[STEPS + 2 * LEAD], dsum[STEPS + LEAD];
GPU_UNROLL for (int t = 0; t < STEPS + 2 * LEAD; ++t) window[t] = causal.read(state, x, t - LEAD);
GPU_UNROLL for (int t = 0; t < STEPS + LEAD; ++t) {
  dsum[t] = causal.present.read(dy, t);
  if (SILU) {
    const Channels sum = causal.apply(window + t), gate = logistic(sum);
    dsum[t] = dsum[t] * gate * (filled<WIDTH>(1.0f) + sum * logistic(-1.0f * sum));
  }
}

const Strip<WIDTH> passed_on(id.z, first - length, LEAD, channel, channels);
Channels dtaps[TAPS + 1] = {};
GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
  Channels dentry = passed_on.read(dlast, t);
  GPU_UNROLL for (int k = 0; k < TAPS; ++k) {
    dentry = dentry + causal.taps[k] * dsum[t + LEAD - k];
    dtaps[k] = dtaps[k] + dsum[t + LEAD] * window[t + LEAD + k];
  }
  dtaps[TAPS] = dtaps[TAPS] + dsum[t + LEAD];
  causal.past.write(dstate, t, dentry);
  causal.present.write(dx, t, dentry);
}

const int runs = (length + LEAD + STEPS - 1) / STEPS;
const Strip<WIDTH> parts(id.z, id.y * (TAPS + 1), runs * (TAPS + 1), channel, channels);
GPU_UNROLL for (int k = 0; k <= TAPS; ++k) parts.write(dfilter, k, dtaps[k]);
