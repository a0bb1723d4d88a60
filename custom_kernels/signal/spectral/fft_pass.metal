#include "signal/spectral/fft_pass.h"
// The CPU's complex FFT. A group transforms SIDE sequences of n points side by side, a sequence to each lane
// of a vector. Sizes are read here, so that one build serves them all.
//
// In each batch of x and of out [batches, 2 * n * count], the `count` sequences are the rows of a matrix, or
// its columns. On the way from columns to rows, the bins are multiplied by the twiddles of a larger FFT: for
// sequence SIDE * t + f, those are coarse [t, n, 2] times fine [n, 2, SIDE].
// `roots` holds n roots of unity, and `plan` ends with the factors of n.
const int n = plan[0], count = plan[1], from_rows = plan[2], to_rows = plan[3], passes = plan[4];
const int tiles = (count - 1) / SIDE + 1, first = threadgroup_position_in_grid.x % tiles * SIDE;
const int held = min(SIDE, count - first);
const size_t batch = size_t(threadgroup_position_in_grid.x / tiles) * n * count * 2;

threadgroup float buffers[2][MOST_POINTS * 2 * SIDE + GAP];
threadgroup float* tile = buffers[0];
threadgroup float* other = buffers[1];
float pairs[2 * SIDE] = {};  // for the last columns, if they are fewer than SIDE

if (from_rows) {
  read_rows(tile, x + batch + size_t(first) * n * 2, held, 2 * n);
} else {
  OUTER_LOOP for (int i = 0; i < n; ++i) {
    const auto values = x + batch + (size_t(i) * count + first) * 2;
    threadgroup float* point = tile + i * (2 * SIDE);
    if (held == SIDE) split_pairs<SIDE>(point, values);
    else split_pairs<SIDE>(point, copy_run<2 * SIDE>(&pairs[0], values, 2 * held));
  }
}

for (int i = 0, stride = 1; i < passes; ++i) {
  const int radix = plan[5 + i];
  const device float2* table = (const device float2*)roots;
  if (radix == 8) stockham_pass<8>(other, tile, table, n, stride);
  if (radix == 4) stockham_pass<4>(other, tile, table, n, stride);
  if (radix == 2) stockham_pass<2>(other, tile, table, n, stride);
  if (radix == 3) stockham_pass<3>(other, tile, table, n, stride);
  if (radix == 5) stockham_pass<5>(other, tile, table, n, stride);
  if (radix == 7) stockham_pass<7>(other, tile, table, n, stride);
  threadgroup float* written = other;
  other = tile, tile = written, stride *= radix;
}

OUTER_LOOP for (int k = 0; to_rows && !from_rows && k < n; ++k) {
  const float2 shared = load2(coarse + (size_t(first / SIDE) * n + k) * 2);
  threadgroup float* point = tile + k * (2 * SIDE);
  const auto own = fine + k * (2 * SIDE);
  SIMD_LOOP for (int f = 0; f < SIDE; ++f) put(point + f, complex_product(get(point + f), complex_product(shared, get(own + f))));
}

if (to_rows) {
  write_rows(out + batch + size_t(first) * n * 2, tile, held, 2 * n);
} else {
  OUTER_LOOP for (int k = 0; k < n; ++k) {
    device float* values = out + batch + (size_t(k) * count + first) * 2;
    const threadgroup float* point = tile + k * (2 * SIDE);
    if (held == SIDE) join_pairs<SIDE>(values, point);
    else join_pairs<SIDE>(&pairs[0], point), copy_run<2 * SIDE>(values, &pairs[0], 2 * held);
  }
}
