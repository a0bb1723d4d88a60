// The order that `quietest_order` gives at most 64 biquads [count, 2, 3]. One SIMD group does it all. Each lane
// keeps to its own columns of gains [count + 2, frequencies], whose last rows sum the chosen sections' and all.
constexpr int GRID = 65;
const int lane = thread_index_in_simdgroup, count = biquads_shape[0], columns = GRID + count;
device float* done = gains + count * columns;
device float* total = done + columns;

for (int column = lane; column < columns; column += LANES) {
  // The frequency's cosine is side (1 - gap).
  float side = cos(M_PI_F * column / (GRID - 1)), gap = 1.0f - fabs(side);
  if (column >= GRID) {
    const auto a = biquads + (column - GRID) * 6 + 3;
    const float a1 = a[1] / a[0], a2 = a[2] / a[0], radius = sqrt(fmax(a2, 1e-30f));
    side = -a1;
    gap = clamp(((1.0f - fabs(a1) + a2) - (1.0f - radius) * (1.0f - radius)) / (2.0f * radius), 0.0f, 1.0f);
  }
  side = side < 0.0f ? -1.0f : 1.0f;
  float sum = 0.0f;
  for (int section = 0; section < count; ++section) {
    float sizes[2];
    bool silent = false;
    for (int k = 0; k < 2; ++k) {
      const auto c = biquads + section * 6 + 3 * k;
      const float peak = fmax(fmax(fabs(c[0]), fabs(c[1])), fabs(c[2]));
      const float real = ((c[0] + side * c[1] + c[2]) - gap * (c[0] + c[2])) / peak, sine = (c[0] - c[2]) / peak;
      sizes[k] = log2(peak) + 0.5f * log2(real * real + sine * sine * gap * (2.0f - gap) + 1e-28f);
      silent = silent || peak == 0.0f;
    }
    sum += gains[section * columns + column] = silent ? 0.0f : sizes[0] - sizes[1];
  }
  done[column] = 0.0f;
  total[column] = sum;
}

ulong taken = 0;
for (int turn = 0; turn < count; ++turn) {
  int best = -1;
  float least = 0.0f;
  for (int section = 0; section < count; ++section) {
    if (taken >> section & 1) continue;
    float before = -INFINITY, after = -INFINITY;
    for (int column = lane; column < columns; column += LANES) {
      const float so_far = done[column] + gains[section * columns + column];
      before = fmax(before, so_far);
      after = fmax(after, total[column] - so_far);
    }
    const float cost = simd_max(before) + simd_max(after);
    if (best < 0 || cost < least) best = section, least = cost;
  }
  taken |= ulong(1) << best;
  for (int column = lane; column < columns; column += LANES) done[column] += gains[best * columns + column];
  if (lane == 0) order[turn] = best;
}
