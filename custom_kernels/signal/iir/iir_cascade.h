// Steps of the state of a cascade of second-order sections.

constant constexpr int SIDE = 32;  // samples in a chunk, and chunks in a tile
constant constexpr int TILE = SIDE * SIDE;

// One sample: s = [[m, 1], [d, m]] s + b u.
METAL_FUNC void advance(float m, float d, float b1, float b2, float u, thread float& s1, thread float& s2) {
  const float before = s1;
  s1 = m * before + (b1 * u + s2);
  s2 = d * before + (m * s2 + b2 * u);
}

// Many samples without input: state = matrix state. No section depends on a later one.
template <int ORDER, typename Pointer>
METAL_FUNC void leap(Pointer matrix, thread float* state) {
  UNROLL for (int i = ORDER - 2; i >= 0; i -= 2) {
    float first = 0.0f, second = 0.0f;
    UNROLL for (int j = 0; j < i + 2; ++j) {
      first += matrix[i * ORDER + j] * state[j];
      second += matrix[(i + 1) * ORDER + j] * state[j];
    }
    state[i] = first, state[i + 1] = second;
  }
}
