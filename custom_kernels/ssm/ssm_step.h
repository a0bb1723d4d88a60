// A head's rate of decay and step size. In mlx-lm's conventions `a` holds log(-a), and dt still needs its
// bias, softplus and limits.
struct Rates {
  float rate, step, slope;  // the slope is that of the step, against dt
};

template <bool MLX_LM>
METAL_FUNC Rates rates_of(float a, float dt, float dt_bias, float low, float high) {
  if (!MLX_LM) return {a, dt, 1.0f};
  const float raw = dt + dt_bias, small = precise::exp(-abs(raw));
  const float step = (raw > 0.0f ? raw : 0.0f) + log1p(small), slope = (raw > 0.0f ? 1.0f : small) / (1.0f + small);
  // clamp would hide a NaN.
  return {-precise::exp(a), step < low ? low : step > high ? high : step, step < low || step > high ? 0.0f : slope};
}
