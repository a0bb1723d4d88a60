// Complex numbers as pairs of floats.

METAL_FUNC float2 complex_product(float2 a, float2 b) {
  return float2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

METAL_FUNC float2 conjugate(float2 a) {
  return float2(a.x, -a.y);
}

// Two bins of a real signal's spectrum that mirror each other about a quarter of its sample rate.
struct BinPair {
  float2 low, high;
};

// The signal's even and odd samples were the parts of a complex FFT of n points. From that FFT's bins k and
// n - k, and root = exp(-i pi k / n), this gives twice the signal's own.
METAL_FUNC BinPair separated(float2 a, float2 b, float2 root) {
  const float2 even = float2(a.x + b.x, a.y - b.y), odd = complex_product(float2(a.y + b.y, b.x - a.x), root);
  return {even + odd, float2(even.x - odd.x, odd.y - even.y)};
}

METAL_FUNC float squared_size(float2 a) {
  return a.x * a.x + a.y * a.y;
}
