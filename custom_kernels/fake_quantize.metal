// x [before, channels, after]; scale holds one value, or one for each channel.
const size_t first = size_t(threadgroup_position_in_grid.x) * TILE;
const size_t left = size_t(x_shape[0]) * x_shape[1] * x_shape[2] - first;
const uint count = left < TILE ? uint(left) : TILE;
const uint channels = scale_shape[0], after = x_shape[2];
const uint first_channel = first / after % channels, phase = first % after;
const bool one_channel = channels == 1 || phase + count <= after;

SIMD_LOOP
for (uint i = thread_position_in_threadgroup.x; i < count; i += THREADS) {
  const float step = scale[one_channel ? first_channel : (first_channel + (phase + i) / after) % channels];
  const float level = metal::round(metal::precise::divide(float(x[first + i]), step));
  // clamp() would drop a NaN.
  out[first + i] = T(step * (level > limit ? limit : level < -limit ? -limit : level));
}
