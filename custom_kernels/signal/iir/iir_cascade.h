#include "signal/iir/section.h"
// Steps of the state of a cascade of second-order sections.

constant constexpr int SIDE = 32;  // samples in a chunk, and chunks in a tile
constant constexpr int TILE = SIDE * SIDE;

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

// One of two pointers, which may be into different address spaces.
template <bool FIRST>
struct Either {
  template <typename A, typename B>
  static METAL_FUNC A of(A first, B) { return first; }
};

template <>
struct Either<false> {
  template <typename A, typename B>
  static METAL_FUNC B of(A, B second) { return second; }
};
