// The size / 2 + 1 bins that an inverse real FFT takes: the first bins of a row of spectra, each times
// its gain, then zeros. Real and imaginary parts are interleaved.
const uint samples = size, bins = samples / 2 + 1, kept = gains_shape[0];
const size_t row = threadgroup_position_in_grid.y;
const auto spectrum = spectra + row * spectra_shape[1];
const uint first = threadgroup_position_in_grid.x * TILE, end = min(first + TILE, bins);

for (uint k = first + thread_position_in_threadgroup.x; k < end; k += THREADS) {
  float2 bin = k < kept ? load2(spectrum + 2 * k) * gains[k] : float2(0.0f, 0.0f);
  if (k == 0 || 2 * k == samples) bin.y = 0.0f;
  store2(out + 2 * (row * bins + k), bin);
}
