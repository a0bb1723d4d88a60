#include "common/complex.h"
// Complex FFTs of R0 * R1 * R2 points, in place, on a tile of frames in threadgroup memory.

// The DFT of R values in registers, where roots[e * STEP] = exp(-2 pi i e / R).
template <int R, int STEP>
METAL_FUNC void small_dft(thread float2* v, const device float2* roots) {
  constexpr int P = R % 2 == 0 ? 2 : R % 3 == 0 ? 3 : 5, Q = R / P;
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

// SIDE frames lie side by side, value by value: 1 on a GPU, and all of the tile's on a CPU.
template <int R0, int R1, int R2, int SIDE>
struct TileFFT {
  enum : int {
    POINTS = R0 * R1 * R2,
    // Gaps after each row and plane keep every pass clear of bank conflicts.
    ROW = R2 | 1,
    PLANE = R1 * ROW + 16 / R0 % 16,
    FLOATS_PER_FRAME = 2 * R0 * PLANE
  };

  // Offsets into the tile, in floats. One of a frame and one of a point add up.
  static METAL_FUNC uint frame(uint f) { return SIDE > 1 ? f : f * FLOATS_PER_FRAME; }
  static METAL_FUNC uint place(uint plane, uint row, uint column) {
    return (plane * PLANE + row * ROW + column) * (2 * SIDE);
  }
  static METAL_FUNC uint point(uint m) { return place(m / (R1 * R2), m / R2 % R1, m % R2); }
  // The transform leaves its results in digit-reversed order.
  static METAL_FUNC uint bin(uint k) { return place(k % R0, k / R0 % R1, k / (R0 * R1)); }

  static METAL_FUNC float2 load(const threadgroup float* slot) { return float2(slot[0], slot[SIDE]); }
  static METAL_FUNC void store(threadgroup float* slot, float2 value) {
    slot[0] = value.x;
    slot[SIDE] = value.y;
  }

  // The inverse FFT of half the size gives a real frame's even and odd samples; it is the conjugate of the
  // conjugate's forward FFT. This readies the frame's bins k and POINTS - k for it, and `samples` reads it.
  static METAL_FUNC void store_for_inverse(threadgroup float* points, uint k, float2 low, float2 high, float2 root) {
    if (k == 0) low.y = high.y = 0.0f;
    const float2 even = float2(low.x + high.x, high.y - low.y);
    const float2 odd = complex_product(float2(-low.y - high.y, high.x - low.x), root);
    store(points + point(k), even + odd);
    store(points + point(k ? POINTS - k : 0), float2(even.x - odd.x, odd.y - even.y));
  }
  static METAL_FUNC float2 samples(const threadgroup float* points, uint pair) {
    return load(points + bin(pair)) * float2(0.5f / POINTS, -0.5f / POINTS);
  }

  // DFTs over R points that lie SPAN apart, each followed by its column of twiddles [R, SPAN].
  template <int R, int SPAN>
  static METAL_FUNC void pass(threadgroup float* tile, uint frames, const device float2* roots,
                              const device float2* twiddles, uint worker, uint workers) {
    constexpr uint PER_FRAME = POINTS / R;
    for (uint item = worker; item < (frames + SIDE - 1) / SIDE * PER_FRAME; item += workers) {
      const uint butterfly = item % PER_FRAME, offset = butterfly % SPAN;
      threadgroup float* first =
          tile + frame(item / PER_FRAME * SIDE) + point(butterfly / SPAN * (R * SPAN) + offset);
      SIMD_LOOP
      for (int f = 0; f < SIDE; ++f) {
        threadgroup float* values = first + f;
        float2 v[R];
        UNROLL
        for (int j = 0; j < R; ++j) v[j] = load(values + point(j * SPAN));
        small_dft<R, 2 * POINTS / R>(v, roots);
        UNROLL
        for (int j = 0; j < R; ++j) {
          if (SPAN > 1 && j > 0) v[j] = complex_product(v[j], (twiddles + offset)[j * SPAN]);
          store(values + point(j * SPAN), v[j]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // `table` holds the 2 * POINTS roots of unity, then the twiddles of the first two passes.
  static METAL_FUNC void transform(threadgroup float* tile, uint frames, const device float2* table,
                                   uint worker, uint workers) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if constexpr (R0 > 1) pass<R0, R1 * R2>(tile, frames, table, table + 2 * POINTS, worker, workers);
    pass<R1, R2>(tile, frames, table, table + 3 * POINTS, worker, workers);
    pass<R2, 1>(tile, frames, table, table, worker, workers);
  }
};
