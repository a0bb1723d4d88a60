#include "common/tile_layout.h"
// The product of tiles on NVIDIA's tensor cores, and the copies that keep them fed. See tile.h.
#ifdef TILE_BY_MMA

// Tiles that a Stream has copied to shared memory.
template <typename T>
struct Staged {
  uint address;

  METAL_FUNC Staged operator+(int offset) const { return {address + offset * uint(sizeof(T))}; }
  METAL_FUNC const T& operator[](int i) const { return *(const T*)__cvta_shared_to_generic((*this + i).address); }
};

METAL_FUNC float tf32(float x) {
  uint bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return as_type<float>(bits);
}

// pair[r][h] is a lane's two elements of the block in row r and column h.
struct BfloatTile {
  uint pair[2][2];
};

METAL_FUNC BfloatTile narrowed(const Tile& tile) {
  BfloatTile narrow;
  UNROLL for (int i = 0; i < 4; ++i) {
    narrow.pair[i % 2][i / 2] = bfloat_pair(tile.value[i / 2 * 2][i % 2], tile.value[i / 2 * 2 + 1][i % 2]);
  }
  return narrow;
}

METAL_FUNC Tile widened(const BfloatTile& narrow) {
  Tile tile;
  FOR_HELD(r, c) tile.value[c][r] = bfloat_in(narrow.pair[r][c / 2], c % 2);
  return tile;
}

template <bool TRANSPOSED>
METAL_FUNC BfloatTile load_blocks(Staged<bfloat> tile, Lane lane) {
  // Each lane points to one row of the block that is to be pair[r][h].
  const int r = lane.index >> 4, h = lane.index >> 3 & 1;
  const int offset = tile_offset(8 * (TRANSPOSED ? h : r) + (lane.index & 7), 8 * (TRANSPOSED ? r : h));
  BfloatTile b;
#define LOAD_BLOCKS(OPTION)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" OPTION ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
               : "=r"(b.pair[0][0]), "=r"(b.pair[0][1]), "=r"(b.pair[1][0]), "=r"(b.pair[1][1]) \
               : "r"((tile + offset).address))
  if (TRANSPOSED) LOAD_BLOCKS(".trans");
  else LOAD_BLOCKS("");
  return b;
}

template <bool TRANSPOSED>
METAL_FUNC Tile read_tile(Staged<bfloat> tile, Lane lane) {
  return widened(load_blocks<TRANSPOSED>(tile, lane));
}

template <typename T, bool SPLIT>
struct Left {
  Tile high, low;

  Left() = default;
  METAL_FUNC Left(const Tile& tile) {
    FOR_HELD(r, c) {
      high.value[c][r] = tf32(tile.value[c][r]);
      low.value[c][r] = tile.value[c][r] - high.value[c][r];
    }
  }
};

template <bool SPLIT>
struct Left<bfloat, SPLIT> {
  BfloatTile high, low;

  Left() = default;
  METAL_FUNC Left(const Tile& tile) : high(narrowed(tile)) {
    Tile rest = widened(high);
    FOR_HELD(r, c) rest.value[c][r] = tile.value[c][r] - rest.value[c][r];
    low = narrowed(rest);
  }
};

template <bool TRANSPOSED>
METAL_FUNC Left<bfloat, false> left_factor(Staged<bfloat> tile, Lane lane) {
  Left<bfloat, false> left;
  left.high = load_blocks<TRANSPOSED>(tile, lane);
  return left;
}

template <bool TRANSPOSED, typename Pointer>
METAL_FUNC auto left_factor(Pointer data, Lane lane) {
  using T = decltype(detail::by_value(data[0]));
  return Left<T, is_same_v<T, float>>(read_tile<TRANSPOSED>(data, lane));
}

// The tensor cores take a right factor as its transpose.
template <bool TRANSPOSED, typename Pointer>
METAL_FUNC auto right_factor(Pointer data, Lane lane) {
  if constexpr (is_same_v<Pointer, Staged<bfloat>>) return load_blocks<!TRANSPOSED>(data, lane);
  else if constexpr (sizeof(data[0]) == 2) return narrowed(read_tile<!TRANSPOSED>(data, lane));
  else return read_tile<!TRANSPOSED>(data, lane);
}

// Half n of the columns of `sum` gains a * b, where a and b are registers as the instruction wants them.
#define MMA(SHAPE, TYPE, sum, n, a0, a1, a2, a3, b0, b1)                                                   \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "                                      \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
      : "+f"(sum.value[2 * n][0]), "+f"(sum.value[2 * n + 1][0]), "+f"(sum.value[2 * n][1]),               \
        "+f"(sum.value[2 * n + 1][1])                                                                      \
      : "r"(as_type<uint>(a0)), "r"(as_type<uint>(a1)), "r"(as_type<uint>(a2)), "r"(as_type<uint>(a3)),    \
        "r"(as_type<uint>(b0)), "r"(as_type<uint>(b1)))

METAL_FUNC void multiply_add(Tile& sum, const BfloatTile& a, const BfloatTile& b) {
  UNROLL for (int n = 0; n < 2; ++n) {
    MMA("m16n8k16", "bf16", sum, n, a.pair[0][0], a.pair[1][0], a.pair[0][1], a.pair[1][1], b.pair[n][0], b.pair[n][1]);
  }
}

// This instruction numbers the terms of its sum in another order than we do, but the same one in both factors.
METAL_FUNC void multiply_add(Tile& sum, const Tile& a, const Tile& b) {
  UNROLL for (int k = 0; k < HELD_COLUMNS; k += 2) {
    UNROLL for (int n = 0; n < 2; ++n) {
      MMA("m16n8k8", "tf32", sum, n, a.value[k][0], a.value[k][1], a.value[k + 1][0], a.value[k + 1][1],
          b.value[k][n], b.value[k + 1][n]);
    }
  }
}

template <bool SPLIT>
METAL_FUNC void add_product(Tile& sum, const Left<bfloat, SPLIT>& left, const BfloatTile& right) {
  if (SPLIT) multiply_add(sum, left.low, right);
  multiply_add(sum, left.high, right);
}

template <bool SPLIT>
METAL_FUNC void add_product(Tile& sum, const Left<float, SPLIT>& left, const Tile& whole) {
  const Left<float, SPLIT> right(whole);
  if (!SPLIT) return multiply_add(sum, left.high, right.high);
  // Tensor cores round their sums towards zero, so a long sum is kept outside them.
  Tile product = {};
  multiply_add(product, left.low, right.high);
  multiply_add(product, left.high, right.low);
  multiply_add(product, left.high, right.high);
  FOR_HELD(r, c) sum.value[c][r] += product.value[c][r];
}

#endif
