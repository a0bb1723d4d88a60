// The first bins of each row of spectra, times their gains, then zeros: the size / 2 + 1 bins that an
// inverse real FFT takes. Real and imaginary parts are interleaved.
const uint samples = size[0], bins = samples / 2 + 1, kept = gains_shape[0];
const size_t row = threadgroup_position_in_grid.y;
const auto spectrum = spectra + row * spectra_shape[1];

GPU_UNROLL
for (uint turn = 0; turn < TILE; turn += THREADS) {
  const uint k = threadgroup_position_in_grid.x * TILE + turn + thread_position_in_threadgroup.x;
  float2 bin = k < kept ? float2(spectrum[2 * k], spectrum[2 * k + 1]) * gains[k] : float2(0.0f, 0.0f);
  if (k == 0 || 2 * k == samples) bin.y = 0.0f;
  if (k < bins) ((device float2*)out)[row * bins + k] = bin;
}
