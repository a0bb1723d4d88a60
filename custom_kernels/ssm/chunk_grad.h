#include "ssm/chunk.h"
// The two halves of chunk_grad: sums over value channels on the matrix units, then each key channel on its own.

// Brings BLOCK tiles of [key channel, value channel] past one chunk: the state forwards, or its cotangent backwards.
template <typename R, typename Packed, bool PER_CHANNEL, int BLOCK>
struct Passage {
  Left<Packed, is_same_v<Packed, float>> vectors[2][BLOCK];
  float kept[BLOCK][HELD_ROWS];

  // The arguments point to the chunk's records, at the block's first channel.
  template <bool BACKWARDS>
  METAL_FUNC void prepare(const device Packed* packed, const device float* mixers, const device float* decays, Lane lane) thread {
    UNROLL for (int b = 0; b < BLOCK; ++b) {
      UNROLL for (int i = 0; i < (BACKWARDS ? R::READERS : R::WRITERS); ++i) {
        Tile tile = read_tile<false>(packed + (BACKWARDS ? R::reader_tile(i, b) : R::writer_tile(i, b)), lane);
        if (BACKWARDS) R::scale_for_reader(tile, i, mixers, lane);
        else R::scale_for_writer(tile, mixers, lane);
        vectors[i][b] = tile;
      }
      UNROLL for (int r = 0; r < HELD_ROWS; ++r) kept[b][r] = PER_CHANNEL ? decays[b * TILE + lane.row(r)] : mixers[R::KEPT];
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
      Pack<WIDTH> reader, Pack<WIDTH> start, thread const Pack<WIDTH> (&overlap)[WRITERS][CHUNK], int gates, int writes) thread {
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
