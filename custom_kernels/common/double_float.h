// Numbers of about 48 bits, each the sum of a float and a much smaller one. Metal has no double.

struct DoubleFloat {
  float high, low;
};

METAL_FUNC DoubleFloat exactly(float x) {
  return {x, 0.0f};
}

METAL_FUNC DoubleFloat normalised(float high, float low) {
  const float sum = high + low;
  return {sum, low - (sum - high)};
}

METAL_FUNC DoubleFloat operator+(DoubleFloat a, DoubleFloat b) {
  const float sum = a.high + b.high, from_b = sum - a.high;
  const float lost = (a.high - (sum - from_b)) + (b.high - from_b);
  return normalised(sum, lost + (a.low + b.low));
}

METAL_FUNC DoubleFloat operator-(DoubleFloat a) {
  return {-a.high, -a.low};
}

METAL_FUNC DoubleFloat operator-(DoubleFloat a, DoubleFloat b) {
  return a + -b;
}

METAL_FUNC DoubleFloat operator*(DoubleFloat a, DoubleFloat b) {
  // A compiler could fuse a plain product into the next sum, which must see it rounded.
  const float product = fma(a.high, b.high, 0.0f);
  return normalised(product, fma(a.high, b.high, -product) + (a.high * b.low + a.low * b.high));
}

METAL_FUNC DoubleFloat reciprocal(DoubleFloat a) {
  const float guess = 1.0f / a.high;
  return normalised(guess, guess * (exactly(1.0f) - a * exactly(guess)).high);
}

// Several of them, with like parts together.
template <int COUNT>
struct DoubleFloats {
  float high[COUNT], low[COUNT];

  METAL_FUNC DoubleFloat operator[](int i) const thread { return {high[i], low[i]}; }
  METAL_FUNC void set(int i, DoubleFloat x) thread { high[i] = x.high, low[i] = x.low; }
};
