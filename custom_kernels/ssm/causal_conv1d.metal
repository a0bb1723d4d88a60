#include "common/pack.h"
#include "ssm/causal_conv1d.h"
// A thread filters STEPS tokens of its channels. The threads of the first run also pass the state on.

using Channels = Pack<WIDTH>;
const uint3 id = threadgroup_position_in_grid;
const int length = x_shape[1], channels = D ? D : x_shape[2], first = id.y * STEPS;
const int channel = (id.x * THREADS + thread_index_in_threadgroup) * WIDTH;
const CausalFilter<WIDTH, TAPS> causal(weight, bias, id.z, first, length, channel, channels);

Channels window[STEPS + TAPS - 1];
GPU_UNROLL for (int t = 0; t < STEPS + TAPS - 1; ++t) window[t] = causal.read(state, x, t);
GPU_UNROLL for (int t = 0; t < STEPS; ++t) {
  Channels sum = causal.apply(window + t);
  if (SILU) sum = sum * logistic(sum);
  causal.present.write(y, t + TAPS - 1, sum);
}
if (first == 0) {
  GPU_UNROLL for (int t = 0; t < TAPS - 1; ++t) causal.past.write(last, t, causal.read(state, x, length + t));
}
