#include "common/transpose.h"
#include "signal/spectral/small_dft.h"
// A tile holds, for each point, the real parts of SIDE sequences and then their imaginary parts.
constant constexpr int SIDE = 16;
constant constexpr int GAP = 5 * 2 * SIDE;  // between two tiles, so that they fall in different sets of the cache

template <typename Pointer>
METAL_FUNC float2 get(Pointer slot) {
  return float2(slot[0], slot[SIDE]);
}

METAL_FUNC void put(threadgroup float* slot, float2 value) {
  slot[0] = value.x;
  slot[SIDE] = value.y;
}

// One step of Stockham's FFT of n points, which keeps them in order. The earlier radices multiply to `stride`.
template <int R>
METAL_FUNC void stockham_pass(threadgroup float* to, const threadgroup float* from, const device float2* roots, int n, int stride) {
  const long span = n / R, apart = span * (2 * SIDE), next = stride * (2 * SIDE);
  float2 own_roots[R], twiddles[R];
  UNROLL for (int j = 0; j < R; ++j) own_roots[j] = roots[j * span];
  for (long p = 0; p < span; p += stride) {
    UNROLL for (int j = 1; j < R; ++j) twiddles[j] = roots[p * j];
    OUTER_LOOP for (long q = 0; q < stride; ++q) {
      const threadgroup float* source = from + (p + q) * (2 * SIDE);
      threadgroup float* result = to + (R * p + q) * (2 * SIDE);
      SIMD_LOOP for (int f = 0; f < SIDE; ++f) {
        float2 v[R];
        UNROLL for (int j = 0; j < R; ++j) v[j] = get(source + j * apart + f);
        small_dft<R, 1>(v, own_roots);
        UNROLL for (int j = 0; j < R; ++j) put(result + j * next + f, j ? complex_product(v[j], twiddles[j]) : v[j]);
      }
    }
  }
}

// Copies `most` values, or WHOLE if that is fewer, in pieces of constant size.
template <int WHOLE, typename To, typename From>
METAL_FUNC To copy_run(To to, From from, int most) {
  if (most >= WHOLE) {
    __builtin_memcpy(to, from, WHOLE * sizeof(float));
  } else if constexpr (WHOLE > 1) {
    const int done = most & WHOLE / 2;
    if (done) copy_run<WHOLE / 2>(to, from, WHOLE / 2);
    copy_run<WHOLE / 2>(to + done, from + done, most - done);
  }
  return to;
}

// A tile from, and to, `count` rows of `width` floats. A square that is not whole goes through a copy.
template <typename Pointer>
METAL_FUNC void read_rows(threadgroup float* tile, Pointer rows, int count, int width) {
  float square[SIDE * SIDE] = {};
  for (int i = 0; i < width; i += SIDE) {
    const bool whole = count == SIDE && i + SIDE <= width;
    OUTER_LOOP for (int f = 0; !whole && f < count; ++f) copy_run<SIDE>(square + f * SIDE, rows + long(f) * width + i, width - i);
    copy_transposed<SIDE, SIDE>(tile + i * SIDE, SIDE, whole ? rows + i : &square[0], whole ? width : SIDE);
  }
}

METAL_FUNC void write_rows(device float* rows, const threadgroup float* tile, int count, int width) {
  float square[SIDE * SIDE];
  for (int i = 0; i < width; i += SIDE) {
    const bool whole = count == SIDE && i + SIDE <= width;
    copy_transposed<SIDE, SIDE>(whole ? rows + i : &square[0], whole ? width : SIDE, tile + i * SIDE, SIDE);
    OUTER_LOOP for (int f = 0; !whole && f < count; ++f) copy_run<SIDE>(rows + long(f) * width + i, square + f * SIDE, width - i);
  }
}
