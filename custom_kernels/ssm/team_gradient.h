#include "ssm/chunk_grad.h"
// With one gate a head, all key channels follow the same recurrence. So a GPU differentiates it once, for their sum,
// with a lane for each read. The gradients of the team's query and key add up as tiles.

template <typename R, int BLOCK>
struct TeamGradient {
  enum { KEY = 1, PITCH = CHUNK + 4, SHARERS = TILE / HELD_ROWS };  // SHARERS lanes hold each column of a tile
  Tile dvectors[2][BLOCK];  // of the query and the key
  Tile weights[R::READERS];  // of each key in each reader's gradient

  // Adds one head, and leaves each lane's share of the gradients of its gates and strengths in `gradient`.
  // `packed` points to the block's first channel. Only the first block counts the scores.
  template <int WIDTH, int LANES, typename Products, typename Packed>
  METAL_FUNC void add(
      thread ChannelGradient<WIDTH, R::WRITERS>& gradient,
      thread const Products& products,
      const device Packed* packed,
      const device float* scores,
      const device float* mixers,
      bool is_first,
      Board<WIDTH, LANES> board,
      Lane lane) thread {
    // Each read's product with the first state, each write's with the last cotangent, and that of those two.
    const ColumnFactors since(mixers + R::SINCE_START, lane), until(mixers + R::UNTIL_END, lane);
    float reads[HELD_COLUMNS] = {}, writes[HELD_COLUMNS] = {}, passing = 0.0f;
    UNROLL for (int b = 0; b < BLOCK; ++b) {
      const Tile vectors[2] = {
          read_tile<false>(packed + R::reader_tile(QUERY, b), lane), read_tile<false>(packed + R::writer_tile(0, b), lane)};
      FOR_HELD(r, c) {
        UNROLL for (int i = 0; i < R::READERS; ++i) {
          const float start = R::sign(i) * products.from_start[i][b].value[c][r];
          reads[c] += vectors[i].value[c][r] * start;
          dvectors[i][b].value[c][r] += since.value[c] * start;
        }
        writes[c] += vectors[KEY].value[c][r] * products.to_end[0][b].value[c][r];
        dvectors[KEY][b].value[c][r] += until.value[c] * products.to_end[0][b].value[c][r];
        passing += products.through[b].value[c][r];
      }
    }
    board.wait();
    UNROLL for (int c = 0; c < HELD_COLUMNS; ++c) {
      board.memory[lane.column(c) * SHARERS + lane.row(0)] = reads[c];
      board.memory[(CHUNK + lane.column(c)) * SHARERS + lane.row(0)] = writes[c];
    }
    board.wait();
    float shares[SHARERS], total = 0.0f;
    read_aligned<SHARERS>(shares, board.memory + board.lane * SHARERS);
    UNROLL for (int i = 0; i < SHARERS; ++i) total += shares[i];
    passing = simd_sum(passing);

    // Row t is what read t makes with each write. The row after those is for the next chunk, which reads all.
    board.wait();
    if (board.lane >= CHUNK) board.memory[CHUNK * PITCH + board.lane - CHUNK] = total;
    const auto own_scores = scores + (lane.row(0) * CHUNK + lane.column(0));
    const auto own_places = board.memory + (lane.row(0) * PITCH + lane.column(0));
    const Lane corner(0);
    FOR_HELD(r, c) {
      float sum = 0.0f;
      UNROLL for (int i = 0; i < R::READERS; ++i) {
        const auto score = own_scores + (i * TILE_SIZE + corner.row(r) * CHUNK + corner.column(c));
        const bool counts = is_first && lane.column(c) < R::writes_before(i, lane.row(r));
        sum += counts ? R::sign(i) * products.overlaps[i].value[c][r] * *score : 0.0f;
      }
      own_places[corner.row(r) * PITCH + corner.column(c)] = sum;
    }
    board.wait();

    float row[CHUNK], gate[CHUNK], strength[CHUNK];
    read_aligned<CHUNK>(row, board.memory + min(board.lane, uint(CHUNK)) * PITCH);
    read_aligned<CHUNK>(gate, mixers + R::GATES);
    read_aligned<CHUNK>(strength, mixers + R::STRENGTHS);
    Pack<WIDTH> overlap[R::WRITERS][CHUNK];
    GPU_UNROLL for (int s = 0; s < CHUNK; ++s) {
      overlap[0][s] = filled<WIDTH>(row[s]);
      gradient.gate[s] = filled<WIDTH>(gate[s]);
      gradient.writer[0][s] = filled<WIDTH>(strength[s]);
    }
    const int seen = board.lane > CHUNK ? 0 : min(int(board.lane) + 1, CHUNK);
    gradient.add_read(filled<WIDTH>(1.0f), filled<WIDTH>(board.lane < CHUNK ? total : passing), overlap, seen, seen);

    // Row t now becomes how much of each write is left at token t.
    board.wait();
    float decay = 1.0f;
    GPU_UNROLL for (int s = CHUNK - 1; s >= 0; --s) {
      if (board.lane < CHUNK) board.memory[board.lane * PITCH + s] = decay * strength[s];
      if (s < seen) decay *= gate[s];
    }
    board.wait();
    FOR_HELD(r, c) {
      const int t = lane.row(r), s = lane.column(c);
      const float left = own_places[corner.row(r) * PITCH + corner.column(c)];
      UNROLL for (int i = 0; i < R::READERS; ++i) {
        if (s < R::writes_before(i, t)) weights[i].value[c][r] += R::sign(i) * left * products.overlaps[i].value[c][r];
      }
    }
  }

  // Gives each thread its own channel of the two gradients.
  template <int WIDTH, int LANES, typename Packed>
  METAL_FUNC void finish(
      thread Pack<WIDTH>* dquery,
      thread Pack<WIDTH>* dkey,
      const device Packed* packed,
      Board<WIDTH, LANES> board,
      Lane lane) thread {
    using Factor = Left<float, is_same_v<Packed, float>>;
    UNROLL for (int i = 0; i < R::READERS; ++i) {
      board.wait();
      FOR_HELD(r, c) board.memory[tile_offset(lane.row(r), lane.column(c))] = weights[i].value[c][r];
      board.wait();
      UNROLL for (int b = 0; b < BLOCK; ++b) {
        const Factor key(read_tile<false>(packed + R::writer_tile(0, b), lane));
        const Factor reader(read_tile<false>(packed + R::reader_tile(i, b), lane));
        add_product(dvectors[i][b], key, right_factor<true>(board.memory, lane));
        add_product(dvectors[KEY][b], reader, right_factor<false>(board.memory, lane));
      }
    }
    deal<BLOCK>(dquery, dvectors[QUERY], board, lane);
    deal<BLOCK>(dkey, dvectors[KEY], board, lane);
  }
};
