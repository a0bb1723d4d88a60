// The least-squares line through a row. A threadgroup is one SIMD group, which takes one tile of the row.

constant constexpr int IN_FLIGHT = 8;  // loads that a GPU's lane issues before it uses the first

// A sample's place in its row, from -1/2 to 1/2.
METAL_FUNC float centred_time(uint i, uint length) {
  return (float(int(i)) - 0.5f * float(length - 1)) * (1.0f / float(length));
}

// Over `count` samples from `first` on: their sum, and their sum weighted by time. They are taken from the
// row's first sample, so that a large offset costs no accuracy.
template <int LANES, typename Pointer>
METAL_FUNC float2 moments(Pointer row, uint length, uint first, int count, int lane) {
  constexpr int DEEP = LANES == 1 ? 1 : IN_FLIGHT;
  const float pivot = float(row[0]);
  float sum = 0.0f, moment = 0.0f;
  SIMD_SUM_LOOP(sum, moment)
  for (int base = lane; base < count; base += DEEP * LANES) {
    UNROLL for (int j = 0; j < DEEP; ++j) {
      const int i = base + j * LANES;
      const float value = (DEEP == 1 || i < count ? float((row + first)[i]) : pivot) - pivot;
      sum += value;
      moment += value * centred_time(first + i, length);
    }
  }
  return float2(simd_sum(sum), simd_sum(moment));
}
