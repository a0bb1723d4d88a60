// Over SHARE frames of the spectra x and y [rows, count, 2 * bins], the sums of |x|^2, |y|^2 and the two
// parts of conj(x) * y, as out [rows, shares, 4, bins].
const uint count = x_shape[1], bins = x_shape[2] / 2, shares = (count + SHARE - 1) / SHARE;
const size_t row = threadgroup_position_in_grid.z, share = threadgroup_position_in_grid.y;
const uint frames = min(uint(SHARE), count - uint(share) * SHARE);
const size_t offset = (row * count + share * SHARE) * (2 * bins);
const uint first = threadgroup_position_in_grid.x * TILE, end = min(first + TILE, bins);

for (uint k = first + thread_position_in_threadgroup.x; k < end; k += THREADS) {
  float4 sums = float4(0.0f);
  auto left = x + offset + 2 * k;
  auto right = y + offset + 2 * k;
  for (uint f = 0; f < frames; ++f, left += 2 * bins, right += 2 * bins) {
    const float2 a = float2(left[0], left[1]), b = float2(right[0], right[1]);
    sums += float4(a.x * a.x + a.y * a.y, b.x * b.x + b.y * b.y, a.x * b.x + a.y * b.y, a.x * b.y - a.y * b.x);
  }
  for (int part = 0; part < 4; ++part) out[((row * shares + share) * 4 + part) * bins + k] = sums[part];
}
