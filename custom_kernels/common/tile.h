#include "common/tile_layout.h"
#include "common/tile_mma.h"
// The product of two tiles, on the target's matrix units. A whole SIMD group calls it together:
//
//   add_product(sum, Left<T, SPLIT>(tile), right_factor<TRANSPOSED>(pointer to T, lane));
//
// The left factor comes from registers, or from `left_factor`, and the right one from memory.
// Sums are float32. NVIDIA's units round the factors: to bfloat16 if T is, and else to 11 bits. With SPLIT they
// take each in two parts, and lose nothing that matters. Apple's units and the CPU multiply in float32.

#ifndef TILE_BY_MMA
template <typename T, bool SPLIT>
struct Left {
  Tile tile;

  Left() thread {}
  Left(thread const Tile& whole) thread : tile(whole) {}
};

template <bool TRANSPOSED, typename T>
METAL_FUNC Left<T, true> left_factor(const device T* data, Lane lane) {
  return read_tile<TRANSPOSED>(data, lane);
}
#endif

#ifdef TILE_BY_SIMDGROUP_MATRIX

template <bool TRANSPOSED, typename Pointer>
METAL_FUNC Tile right_factor(Pointer data, Lane lane) {
  return read_tile<TRANSPOSED>(data, lane);
}

METAL_FUNC simdgroup_float8x8 block_of(thread const Tile& tile, int row, int column) {
  simdgroup_float8x8 block;
  UNROLL for (int i = 0; i < 2; ++i) block.thread_elements()[i] = tile.value[2 * column + i][row];
  return block;
}

template <typename T, bool SPLIT>
METAL_FUNC void add_product(thread Tile& sum, Left<T, SPLIT> left, Tile right) {
  UNROLL for (int row = 0; row < 2; ++row) {
    UNROLL for (int column = 0; column < 2; ++column) {
      simdgroup_float8x8 block = block_of(sum, row, column);
      UNROLL for (int k = 0; k < 2; ++k) {
        simdgroup_multiply_accumulate(block, block_of(left.tile, row, k), block_of(right, k, column), block);
      }
      UNROLL for (int i = 0; i < 2; ++i) sum.value[2 * column + i][row] = block.thread_elements()[i];
    }
  }
}

#elif defined(TILE_BY_ONE_LANE)

// The CPU leaves the right factor in memory, and multiplies whole columns by one element at a time.
template <bool TRANSPOSED>
struct Right {
  const device float* data;
};

template <bool TRANSPOSED>
METAL_FUNC Right<TRANSPOSED> right_factor(const device float* data, Lane) {
  return {data};
}

template <bool SPLIT, bool TRANSPOSED>
__attribute__((noinline)) void add_product(
    thread Tile& sum, thread const Left<float, SPLIT>& left, Right<TRANSPOSED> right) {
  typedef float Column __attribute__((vector_size(4 * TILE), aligned(4), may_alias));
#ifdef __AVX512F__
  constexpr int TOGETHER = 16;  // columns of the sum that fit in registers
#else
  constexpr int TOGETHER = 4;
#endif
  thread Column* sums = (thread Column*)sum.value;
  thread const Column* terms = (thread const Column*)left.tile.value;
  for (int first = 0; first < TILE; first += TOGETHER) {
    Column held[TOGETHER];
    UNROLL for (int n = 0; n < TOGETHER; ++n) held[n] = sums[first + n];
    for (int k = 0; k < TILE; ++k) {
      const Column term = terms[k];
      UNROLL for (int n = 0; n < TOGETHER; ++n) {
        held[n] += term * right.data[TRANSPOSED ? tile_offset(first + n, k) : tile_offset(k, first + n)];
      }
    }
    UNROLL for (int n = 0; n < TOGETHER; ++n) sums[first + n] = held[n];
  }
}

#endif

template <typename Pointer>
METAL_FUNC void scale_columns(thread Tile& tile, Pointer scales, float sign, Lane lane) {
  const ColumnFactors factors(scales, lane);
  FOR_HELD(r, c) tile.value[c][r] *= sign * factors.value[c];
}

// A whole SIMD group asks together.
METAL_FUNC bool all_finite(thread const Tile& tile) {
  float sums[HELD_ROWS] = {};
  FOR_HELD(r, c) sums[r] += tile.value[c][r];
  float sum = 0.0f;
  UNROLL for (int r = 0; r < HELD_ROWS; ++r) sum += sums[r];
#ifdef TILE_BY_MMA
  return __all_sync(~0u, isfinite(sum));
#else
  return simd_all(isfinite(sum));
#endif
}
