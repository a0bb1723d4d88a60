#include "common/aligned.h"
#include "common/pack.h"
// A 16 x 16 matrix of floats that the lanes of one SIMD group hold between them, and its form in memory.

#define TILE 16
#define TILE_SIZE (TILE * TILE)

// Which product a build gets. The emulator gets Metal's.
#if __CUDA_ARCH__ >= 800
#define TILE_BY_MMA
#elif defined(__METAL_VERSION__) || defined(__CUDA_ARCH__) || defined(MSL_STRICT) || defined(MSL_CHECK)
#define TILE_BY_SIMDGROUP_MATRIX
#else
#define TILE_BY_ONE_LANE
#endif

#ifdef TILE_BY_ONE_LANE

#define HELD_ROWS TILE
#define HELD_COLUMNS TILE
// Left alone, compilers vectorise across the columns, with gathers.
#ifdef __clang__
#define COLUMN_LOOP _Pragma("clang loop unroll(disable) vectorize(disable)")
#else
#define COLUMN_LOOP _Pragma("GCC unroll 1")
#endif
#define FOR_HELD(r, c) COLUMN_LOOP for (int c = 0; c < TILE; ++c) SIMD_LOOP for (int r = 0; r < TILE; ++r)

struct Lane {
  Lane(uint) thread {}
  int row(int r) const thread { return r; }
  int column(int c) const thread { return c; }
  int paired_row(int r) const thread { return r; }
};

// A column is one of the CPU's vectors.
METAL_FUNC int tile_offset(int row, int column) {
  return column * TILE + row;
}

#else

#define HELD_ROWS 2
#define HELD_COLUMNS 4
#define FOR_HELD(r, c) UNROLL for (int c = 0; c < HELD_COLUMNS; ++c) UNROLL for (int r = 0; r < HELD_ROWS; ++r)
#define FOR_HELD_PAIRS(r, c) \
  UNROLL for (int c = 0; c < HELD_COLUMNS; c += 2) UNROLL for (int r = 0; r < HELD_ROWS; ++r)

// A tile is four blocks of 8 x 8, and a lane holds the same two neighbouring elements of each.
struct Lane {
  uint index;
  int first_row, first_column;

#ifdef TILE_BY_MMA
  Lane(uint lane) thread : index(lane), first_row(lane >> 2 & 7), first_column((lane & 3) * 2) {}
#else
  Lane(uint lane) thread
      : index(lane), first_row((lane >> 2 & 4) | (lane >> 1 & 3)), first_column((lane >> 1 & 4) | (lane << 1 & 2)) {}
#endif

  int row(int r) const thread { return first_row + 8 * r; }
  int column(int c) const thread { return first_column + c % 2 + c / 2 * 8; }

  // Another numbering, for rows whose order is free: a lane's two are neighbours, so one access serves both.
  int paired_row(int r) const thread { return 2 * first_row + r; }
};

// Block by block, which is how the matrix units load.
METAL_FUNC int tile_offset(int row, int column) {
  return (column >> 3) * 128 + row * 8 + (column & 7);
}

// A lane's elements lie at constant distances from its first, which saves working out each address.
template <typename Pointer>
METAL_FUNC Pointer held_place(Pointer tile, int r, int c, Lane lane) {
  return tile + (lane.first_row * 8 + lane.first_column) + tile_offset(Lane(0).row(r), Lane(0).column(c));
}

#endif

// value[c][r] is the element at (lane.row(r), lane.column(c)).
struct Tile {
  float value[HELD_COLUMNS][HELD_ROWS];
};

template <bool TRANSPOSED, typename Pointer>
METAL_FUNC Tile read_tile(Pointer data, Lane lane) {
  Tile tile;
#ifndef TILE_BY_ONE_LANE
  if (!TRANSPOSED) {
    FOR_HELD_PAIRS(r, c) {
      float pair[2];
      read_aligned<2>(pair, held_place(data, r, c, lane));
      UNROLL for (int i = 0; i < 2; ++i) tile.value[c + i][r] = pair[i];
    }
    return tile;
  }
#endif
  FOR_HELD(r, c) {
    const int row = lane.row(r), column = lane.column(c);
    tile.value[c][r] = float(data[TRANSPOSED ? tile_offset(column, row) : tile_offset(row, column)]);
  }
  return tile;
}

template <typename T>
METAL_FUNC void write_tile(device T* data, thread const Tile& tile, Lane lane) {
#ifdef TILE_BY_ONE_LANE
  FOR_HELD(r, c) data[tile_offset(r, c)] = T(tile.value[c][r]);
#else
  FOR_HELD_PAIRS(r, c) {
    const float pair[2] = {tile.value[c][r], tile.value[c + 1][r]};
    write_aligned<2>(held_place(data, r, c, lane), pair);
  }
#endif
}

// Writes 8 columns, from `column` on, of the WIDTH rows from `row` on.
template <int WIDTH, typename T>
METAL_FUNC void write_half_rows(device T* data, int row, int column, thread const Pack<WIDTH>* columns) {
#ifdef TILE_BY_ONE_LANE
  for (int c = 0; c < 8; ++c) write_pack(data + tile_offset(row, column + c), columns[c], WIDTH);
#else
  float run[8];
  UNROLL for (int c = 0; c < 8; ++c) run[c] = columns[c].part[0];
  write_aligned<8>(data + tile_offset(row, column), run);
#endif
}

// The factors of a lane's columns, from one for each column of a tile.
struct ColumnFactors {
  float value[HELD_COLUMNS];

  template <typename Pointer>
  METAL_FUNC ColumnFactors(Pointer factors, Lane lane) thread {
    UNROLL for (int c = 0; c < HELD_COLUMNS; c += 2) {
      read_aligned<2>(value + c, factors + lane.column(0) + Lane(0).column(c));
    }
  }
};
