// x [before, channels, after]; scale holds one value, or one for each channel.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(x_shape[0]) * x_shape[1] * x_shape[2] - first;
const uint count = left < TILE ? uint(left) : TILE;
const uint channels = scale_shape[0], after = x_shape[2];
const uint first_channel = PER_CHANNEL ? first / after % channels : 0, phase = PER_CHANNEL ? first % after : 0;
const bool one_channel = !PER_CHANNEL || phase + count <= after;
const float first_step = scale[first_channel], limit = float((1 << (BITS - 1)) - 1);

// Division may branch, so every load is issued before the first one.
float values[TILE / THREADS];
GPU_UNROLL SIMD_LOOP
for (uint turn = 0; turn < TILE / THREADS; ++turn) {
  const uint i = turn * THREADS + thread_position_in_threadgroup.x;
  values[turn] = i < count ? float((x + first)[i]) : 0.0f;
}
GPU_UNROLL SIMD_LOOP
for (uint turn = 0; turn < TILE / THREADS; ++turn) {
  const uint i = turn * THREADS + thread_position_in_threadgroup.x;
  const float step = one_channel ? first_step : scale[(first_channel + (phase + i) / after) % channels];
  const float level = metal::round(metal::precise::divide(values[turn], step));
  // clamp() would drop a NaN.
  if (i < count) (out + first)[i] = T(step * (level > limit ? limit : level < -limit ? -limit : level));
}
