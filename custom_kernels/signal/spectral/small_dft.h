#include "common/complex.h"
// The DFT of R values in registers, where roots[e * STEP] = exp(-2 pi i e / R).
template <int R, int STEP, typename Roots>
METAL_FUNC void small_dft(thread float2* v, Roots roots) {
  constexpr int P = R % 2 == 0 ? 2 : R % 3 == 0 ? 3 : R % 5 == 0 ? 5 : R, Q = R / P;
  if constexpr (R == 2) {
    const float2 difference = v[0] - v[1];
    v[0] = v[0] + v[1];
    v[1] = difference;
  } else if constexpr (R == P) {
    // Terms j and R - j share a cosine and have opposite sines.
    const float2 first = v[0];
    float2 sums[R / 2], differences[R / 2];
    UNROLL
    for (int j = 1; j <= R / 2; ++j) {
      sums[j - 1] = v[j] + v[R - j];
      differences[j - 1] = v[j] - v[R - j];
      v[0] = v[0] + sums[j - 1];
    }
    UNROLL
    for (int k = 1; k <= R / 2; ++k) {
      float2 even = first, odd = float2(0.0f, 0.0f);
      UNROLL
      for (int j = 1; j <= R / 2; ++j) {
        const float2 root = roots[j * k % R * STEP];
        even = even + sums[j - 1] * root.x;
        odd = odd + differences[j - 1] * root.y;
      }
      v[k] = float2(even.x - odd.y, even.y + odd.x);
      v[R - k] = float2(even.x + odd.y, even.y - odd.x);
    }
  } else {
    float2 rows[P][Q];
    UNROLL
    for (int q = 0; q < Q; ++q) {
      float2 column[P];
      UNROLL
      for (int p = 0; p < P; ++p) column[p] = v[p * Q + q];
      small_dft<P, STEP * Q>(column, roots);
      UNROLL
      for (int p = 0; p < P; ++p) {
        if (p * q == 0) rows[p][q] = column[p];
        else if (4 * p * q == R) rows[p][q] = float2(column[p].y, -column[p].x);
        else rows[p][q] = complex_product(column[p], roots[p * q * STEP]);
      }
    }
    UNROLL
    for (int p = 0; p < P; ++p) {
      small_dft<Q, STEP * P>(rows[p], roots);
      UNROLL
      for (int q = 0; q < Q; ++q) v[p + P * q] = rows[p][q];
    }
  }
}
