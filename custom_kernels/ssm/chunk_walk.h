#include "ssm/chunk.h"
// One chunk of a walk. Tiles are [value channel, token].

// sum += tile * mixer, for a mixer that is zero where a token would reach an earlier one. Zero times NaN is NaN,
// so with GUARDED each column is found from its own and earlier ones alone.
template <bool EXACT, bool GUARDED, typename Pointer>
METAL_FUNC void mix_forwards(thread Tile& sum, thread const Tile& tile, Pointer mixer, Lane lane) {
  if (!GUARDED) return add_product(sum, Left<float, EXACT>(tile), right_factor<true>(mixer, lane));
  _Pragma("unroll 1") for (int t = 0; t < CHUNK; ++t) {
    Tile earlier, product = {};
    FOR_HELD(r, c) earlier.value[c][r] = lane.column(c) <= t ? tile.value[c][r] : 0.0f;
    add_product(product, Left<float, EXACT>(earlier), right_factor<true>(mixer, lane));
    FOR_HELD(r, c) sum.value[c][r] += lane.column(c) == t ? product.value[c][r] : 0.0f;
  }
}

template <bool EXACT, typename Pointer>
METAL_FUNC void mix_backwards(thread Tile& sum, thread const Tile& tile, Pointer mixer, Lane lane) {
  add_product(sum, Left<float, EXACT>(tile), right_factor<false>(mixer, lane));
}

// Multiplies a tile of the state by a head's decay over the chunk.
template <typename R, bool CAREFULLY, typename Mixers>
METAL_FUNC void decay_by_head(thread Tile& state, Mixers mixers) {
  const float change = CAREFULLY ? mixers[R::SMALL_CHANGE] : 0.0f;
  const float base = change == 0.0f ? mixers[R::KEPT] : 1.0f;
  FOR_HELD(r, c) {
    const float before = state.value[c][r];
    state.value[c][r] = CAREFULLY ? base * before + change * before : base * before;
  }
}

// What a chunk gives: its output, and what it writes into the state with each packed vector.
struct Mixed {
  Tile output, written[2];
};

// `read` is what each reader finds in the state that enters the chunk.
template <typename R, int KIND, bool EXACT, bool GUARDED, typename Mixers>
METAL_FUNC Mixed mixed_forwards(thread const Tile& values, thread const Tile* read, Mixers mixers, Lane lane) {
  Mixed mixed = {read[QUERY], {values}};
  if (KIND != MAMBA2) {
    Tile source = read[R::READERS - 1], feedback = {};
    if (KIND == DELTA) FOR_HELD(r, c) source.value[c][r] += values.value[c][r];
    else mix_forwards<EXACT, GUARDED>(source, values, mixers + R::pair(PROBE, 0) * TILE_SIZE, lane);
    mix_forwards<EXACT, GUARDED>(feedback, source, mixers + R::pair(PROBE, R::FED_BACK) * TILE_SIZE, lane);
    mixed.written[R::FED_BACK] = feedback;
  }
  UNROLL for (int w = 0; w < R::WRITERS; ++w) {
    mix_forwards<EXACT, GUARDED>(mixed.output, mixed.written[w], mixers + R::pair(QUERY, w) * TILE_SIZE, lane);
  }
  return mixed;
}

// The transpose of that. Writers read the state's cotangent, readers write it, and the output is the values' gradient.
template <typename R, int KIND, bool EXACT, typename Mixers>
METAL_FUNC Mixed mixed_backwards(thread const Tile& dy, thread Tile* read, Mixers mixers, Lane lane) {
  UNROLL for (int w = 0; w < R::WRITERS; ++w) {
    mix_backwards<EXACT>(read[w], dy, mixers + R::pair(QUERY, w) * TILE_SIZE, lane);
  }
  Mixed mixed = {read[0], {dy}};
  if (KIND != MAMBA2) {
    thread Tile& dsource = mixed.written[PROBE];
    mix_backwards<EXACT>(dsource, read[R::FED_BACK], mixers + R::pair(PROBE, R::FED_BACK) * TILE_SIZE, lane);
    if (KIND == DELTA) mixed.output = dsource;
    else mix_backwards<EXACT>(mixed.output, dsource, mixers + R::pair(PROBE, 0) * TILE_SIZE, lane);
  }
  return mixed;
}

// A lane's place in a [batch, length, heads, width] array, as its SIMD group's tile moves from chunk to chunk.
// Arguments named `ahead` count chunks from the current one.
struct ValueCursor {
  long offset;  // of the lane's first element
  int stride, rows, tokens;  // how many lie from the tile's corner to the array's edges
  bool even;
  Lane lane;

  ValueCursor(uint batch, int chunk, int length, int head, int heads, int first_row, int width, Lane own) thread
      : offset(((long(batch) * length + chunk * CHUNK + own.column(0)) * heads + head) * width +
               first_row + own.paired_row(0)),
        stride(heads * width),
        rows(width - first_row),
        tokens(length - chunk * CHUNK),
        even(width % 2 == 0),
        lane(own) {}

  METAL_FUNC void move(int ahead) thread {
    offset += long(ahead) * CHUNK * stride;
    tokens -= ahead * CHUNK;
  }

  METAL_FUNC bool whole(int ahead) const thread {
    return rows >= TILE && tokens >= (ahead + 1) * CHUNK;
  }

  METAL_FUNC bool holds(int ahead, int r, int c) const thread {
    return lane.paired_row(r) < rows && ahead * CHUNK + lane.column(c) < tokens;
  }

  template <typename Pointer>
  METAL_FUNC Pointer place(Pointer data, int ahead, int r, int c) const thread {
    return data + offset + (long(ahead * CHUNK + Lane(0).column(c)) * stride + r);
  }

  template <typename T, typename Pointer>
  METAL_FUNC void read(thread Run<T, HELD_ROWS>* columns, Pointer data, int ahead) const thread {
    if (whole(ahead) && even && Run<T, HELD_ROWS>::can_start_at(data)) {
      GPU_UNROLL for (int c = 0; c < HELD_COLUMNS; ++c) columns[c].load(place(data, ahead, 0, c));
    } else {
      Tile tile;
      FOR_HELD(r, c) tile.value[c][r] = holds(ahead, r, c) ? float(*place(data, ahead, r, c)) : 0.0f;
      GPU_UNROLL for (int c = 0; c < HELD_COLUMNS; ++c) columns[c].set(tile.value[c]);
    }
  }

  template <typename Pointer>
  METAL_FUNC void prefetch_tokens(Pointer data, int ahead) const thread {
    // A lane's column gives two bits of a token's number, and its row the other two.
    const int token = lane.row(0) % 2 + lane.row(0) / 4 * 8;
    if (whole(ahead)) prefetch(place(data, ahead, 0, 0) + long(token) * stride);
  }

  template <typename T>
  METAL_FUNC void write(device T* data, thread const Tile& tile) const thread {
    if (whole(0) && even) {
      GPU_UNROLL for (int c = 0; c < HELD_COLUMNS; ++c) write_aligned<HELD_ROWS>(place(data, 0, 0, c), tile.value[c]);
    } else {
      FOR_HELD(r, c) {
        if (holds(0, r, c)) *place(data, 0, r, c) = T(tile.value[c][r]);
      }
    }
  }
};
