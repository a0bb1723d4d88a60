// Complex numbers as pairs of floats.

METAL_FUNC float2 complex_product(float2 a, float2 b) {
  return float2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

METAL_FUNC float2 conjugate(float2 a) {
  return float2(a.x, -a.y);
}
