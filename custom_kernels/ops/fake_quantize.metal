// x [before, channels, after]; scale holds one value, or one for each channel.
// With GRADIENT, `out` is that of x, and with LEARNT too, `shares` is what each value adds to its scale's.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(x_shape[0]) * x_shape[1] * x_shape[2] - first;
const uint count = left < TILE ? uint(left) : TILE;
const uint channels = scale_shape[0], after = x_shape[2];
const uint first_channel = PER_CHANNEL ? first / after % channels : 0, phase = PER_CHANNEL ? first % after : 0;
const bool one_channel = !PER_CHANNEL || phase + count <= after;
const float first_step = scale[first_channel], limit = float((1 << (BITS - 1)) - 1);

// Division may branch, so every load is issued before the first one.
float values[TILE / THREADS], pulls[TILE / THREADS];
GPU_UNROLL SIMD_LOOP
for (uint turn = 0; turn < TILE / THREADS; ++turn) {
  const uint i = turn * THREADS + thread_position_in_threadgroup.x;
  values[turn] = i < count ? float((x + first)[i]) : 0.0f;
  if (GRADIENT) pulls[turn] = i < count ? float((cotangent + first)[i]) : 0.0f;
}
GPU_UNROLL SIMD_LOOP
for (uint turn = 0; turn < TILE / THREADS; ++turn) {
  const uint i = turn * THREADS + thread_position_in_threadgroup.x;
  const float step = one_channel ? first_step : scale[(first_channel + (phase + i) / after) % channels];
  const float ratio = metal::precise::divide(values[turn], step), nearest = metal::round(ratio);
  // clamp() would drop a NaN.
  const float level = nearest > limit ? limit : nearest < -limit ? -limit : nearest;
  const bool passes = abs(values[turn]) <= (CLIPPED ? limit * step : FLT_MAX);
  if (i < count) (out + first)[i] = T(!GRADIENT ? step * level : passes ? pulls[turn] : 0.0f);
  if (LEARNT && i < count) {
    (shares + first)[i] = pulls[turn] * (level - (passes ? clamp(ratio, -FLT_MAX, FLT_MAX) : 0.0f));
  }
}
