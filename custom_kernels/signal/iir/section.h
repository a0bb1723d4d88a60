// One second-order section, as `Sheared` in statespace.py describes it.

// The state goes s' = [[m1, 1], [d, m2]] s + b u, and the output is c.s + gain u.
struct Section {
  float m1, m2, d, b1, b2, c1, c2, gain;
};

METAL_FUNC float output_of(Section f, float u, float s1, float s2) {
  return f.c1 * s1 + (f.c2 * s2 + f.gain * u);
}

METAL_FUNC void advance(Section f, float u, thread float& s1, thread float& s2) {
  const float before = s1;
  s1 = f.m1 * before + (f.b1 * u + s2);
  s2 = f.d * before + (f.m2 * s2 + f.b2 * u);
}
