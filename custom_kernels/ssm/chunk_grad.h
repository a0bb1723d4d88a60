#include "ssm/chunk.h"
// The two halves of chunk_grad: sums over value channels on the matrix units, then each key channel on its own.

// Brings BLOCK tiles of [key channel, value channel] past one chunk: the state forwards, or its cotangent backwards.
template <typename R, typename Packed, bool PER_CHANNEL, int BLOCK>
struct Passage {
  Left<Packed, is_same_v<Packed, float>> vectors[2][BLOCK];
  float kept[BLOCK][HELD_ROWS];

  // The arguments point to the chunk's records, at the block's first channel. Without a branch, the loads of
  // several passages are in flight together.
  METAL_FUNC void prepare(
      bool backwards,
      const device Packed* packed,
      const device float* mixers,
      const device float* decays,
      Lane lane) thread {
    UNROLL for (int b = 0; b < BLOCK; ++b) {
      UNROLL for (int i = 0; i < R::READERS; ++i) {
        const int offset = backwards ? R::reader_tile(i, b) : R::writer_tile(i % R::WRITERS, b);
        Tile tile = read_tile<false>(packed + offset, lane);
        if (R::SCALED) scale_columns(tile, mixers + (backwards ? R::SINCE_START : R::UNTIL_END), R::sign(i), lane);
        vectors[i][b] = tile;
      }
      UNROLL for (int r = 0; r < HELD_ROWS; ++r) {
        kept[b][r] = PER_CHANNEL ? decays[b * TILE + lane.row(r)] : mixers[R::KEPT];
      }
    }
  }

  template <int WRITES, typename Pointer>
  METAL_FUNC void apply(thread Tile* state, Pointer written, Lane lane) const thread {
    UNROLL for (int b = 0; b < BLOCK; ++b) FOR_HELD(r, c) state[b].value[c][r] *= kept[b][r];
    UNROLL for (int i = 0; i < WRITES; ++i) {
      const auto right = right_factor<true>(written + i * TILE_SIZE, lane);
      UNROLL for (int b = 0; b < BLOCK; ++b) add_product(state[b], vectors[i][b], right);
    }
  }
};

// Which of a segment's chunks is passed i-th on the way to chunk `own`: earlier ones, then later ones from the last.
METAL_FUNC int passed(int i, int own) {
  return i < own ? i : SEGMENT - 1 - (i - own);
}

// A chunk's products over the value channels, for BLOCK tiles of key channels.
template <typename R, typename Factor, int BLOCK>
struct Products {
  Tile from_start[R::READERS][BLOCK];  // the chunk's first state with the reads' cotangents
  Tile to_end[R::WRITERS][BLOCK];  // its last state's cotangent with the values written
  Tile through[BLOCK];  // those two states, still to be summed over their columns
  Tile overlaps[R::PAIRS];  // the reads' cotangents with the values written

  // Adds one tile of value channels, given the segment's records. OWN is a constant so that this has no branch.
  template <int OWN, typename Passage, typename Pointer>
  METAL_FUNC void add(
      thread const Passage* passages, Pointer start, Pointer dend, Pointer values, Pointer dreads, Lane lane) thread {
    constexpr int VALUES_SIZE = R::WRITERS * TILE_SIZE, DREADS_SIZE = R::READERS * TILE_SIZE;
    Tile state[BLOCK], dstate[BLOCK];
    UNROLL for (int b = 0; b < BLOCK; ++b) {
      state[b] = read_tile<true>(start + b * TILE_SIZE, lane);
      dstate[b] = read_tile<true>(dend + b * TILE_SIZE, lane);
    }
    GPU_UNROLL for (int i = 0; i < SEGMENT - 1; ++i) {
      if (i < OWN) passages[i].template apply<R::WRITERS>(state, values + passed(i, OWN) * VALUES_SIZE, lane);
      else passages[i].template apply<R::READERS>(dstate, dreads + passed(i, OWN) * DREADS_SIZE, lane);
    }
    UNROLL for (int b = 0; b < BLOCK; ++b) {
      FOR_HELD(r, c) through[b].value[c][r] += state[b].value[c][r] * dstate[b].value[c][r];
    }
    UNROLL for (int r = 0; r < R::READERS; ++r) {
      const auto right = right_factor<false>(dreads + (OWN * DREADS_SIZE + r * TILE_SIZE), lane);
      UNROLL for (int b = 0; b < BLOCK; ++b) add_product(from_start[r][b], Factor(state[b]), right);
    }
    UNROLL for (int w = 0; w < R::WRITERS; ++w) {
      const auto right = right_factor<false>(values + (OWN * VALUES_SIZE + w * TILE_SIZE), lane);
      UNROLL for (int b = 0; b < BLOCK; ++b) add_product(to_end[w][b], Factor(dstate[b]), right);
      UNROLL for (int r = 0; r < R::READERS; ++r) {
        const auto left = left_factor<true>(dreads + (OWN * DREADS_SIZE + r * TILE_SIZE), lane);
        add_product(overlaps[R::pair(r, w)], left, right);
      }
    }
  }
};

// Deals out tiles of [key channel, token], so that each thread gets all tokens of its channels.
template <int BLOCK, int WIDTH, int LANES>
METAL_FUNC void deal(thread Pack<WIDTH>* columns, thread const Tile* tiles, Board<WIDTH, LANES> board, Lane lane) {
  board.wait();
  UNROLL for (int b = 0; b < BLOCK; ++b) {
    FOR_HELD(r, c) board.memory[lane.column(c) * board.PITCH + b * TILE + lane.row(r)] = tiles[b].value[c][r];
  }
  board.wait();
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) columns[t] = board.get(t);
}

// Lays tiles out row by row, for every thread to read.
template <int COUNT, int WIDTH, int LANES>
METAL_FUNC void post(thread const Tile* tiles, Board<WIDTH, LANES> board, Lane lane) {
  board.wait();
  UNROLL for (int i = 0; i < COUNT; ++i) {
    FOR_HELD(r, c) board.memory[i * TILE_SIZE + lane.row(r) * TILE + lane.column(c)] = tiles[i].value[c][r];
  }
  board.wait();
}

// Writes each token's sum over the SIMD group's channels.
template <int WIDTH, int LANES>
METAL_FUNC void write_totals(device float* totals, thread const Pack<WIDTH>* columns, Board<WIDTH, LANES> board) {
  board.wait();
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) board.put(t, columns[t]);
  board.wait();
  for (int t = board.lane; t < CHUNK; t += LANES) totals[t] = board.total(t);
}

// A thread's key channels through one chunk. Multiplied by the cotangent of one read, a channel of the state is a
// number that follows a first-order recurrence, and this differentiates that recurrence step by step.
template <int WIDTH, int WRITERS>
struct ChannelGradient {
  Pack<WIDTH> gate[CHUNK], writer[WRITERS][CHUNK], dgate[CHUNK], dwriter[WRITERS][CHUNK];

  // Adds the gradients due to a read that follows `gates` gates and `writes` writes, and returns its reader's.
  // Its cotangent makes `start` with the chunk's first state, and `overlap` with each value written.
  METAL_FUNC Pack<WIDTH> add_read(
      Pack<WIDTH> reader,
      Pack<WIDTH> start,
      thread const Pack<WIDTH> (&overlap)[WRITERS][CHUNK],
      int gates,
      int writes) thread {
    Pack<WIDTH> before[CHUNK], found = start;
    GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
      if (t >= gates) break;
      before[t] = found;
      found = gate[t] * found;
      UNROLL for (int w = 0; w < WRITERS; ++w) {
        if (t < writes) found = found + overlap[w][t] * writer[w][t];
      }
    }
    GPU_UNROLL for (int t = CHUNK - 1; t >= 0; --t) {
      if (t >= gates) continue;
      UNROLL for (int w = 0; w < WRITERS; ++w) {
        if (t < writes) dwriter[w][t] = dwriter[w][t] + reader * overlap[w][t];
      }
      dgate[t] = dgate[t] + reader * before[t];
      reader = reader * gate[t];
    }
    return found;
  }
};

// Writes the gradients of a head's gates and strengths, from each thread's share.
template <int KIND, int WIDTH, int LANES, typename Gradient>
METAL_FUNC void write_scalars(
    device float* dscalars, thread Gradient& gradient, thread const Pack<WIDTH>* dstrength, Board<WIDTH, LANES> board) {
  if (KIND == MAMBA2) GPU_UNROLL for (int t = 0; t < CHUNK; ++t) gradient.dgate[t] = gradient.dgate[t] * gradient.gate[t];
  write_totals(dscalars, gradient.dgate, board);
  write_totals(dscalars + CHUNK, dstrength, board);
}
