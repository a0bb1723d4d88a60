#include "ssm/chunk.h"
// For one chunk: packs its readers and writers into `vectors`, and writes `scores` [pair, reading token, writing
// token] for the writes that each read can see. PER_CHANNEL, both include the decays, and `kept` gets the chunk's.
// Groups, of one SIMD group: (head, chunk, batch). The heads are the keys' unless PER_CHANNEL.

using R = Rule<KIND, PER_CHANNEL, KEY_TILES>;
using Channels = Pack<WIDTH>;
constexpr int ACROSS = WIDTH * LANES, PARTS = R::PADDED_KEY / ACROSS;
constexpr int AHEAD = KIND == RWKV7 ? 1 : 3;  // tokens in flight, for which RWKV7 has few registers left
threadgroup float memory[R::PAIRS * CHUNK * Board<WIDTH, LANES>::PITCH];

const uint3 id = threadgroup_position_in_grid;
const uint lane = thread_index_in_simdgroup;
const int length = keys_shape[1], key_heads = HK ? HK : keys_shape[2], size = DK ? DK : keys_shape[3];
const int heads = H ? H : threadgroups_per_grid.x, key_head = id.x / (heads / key_heads);
const size_t record = (size_t(id.z) * heads + id.x) * threadgroups_per_grid.y + id.y;
const Channels one = filled<WIDTH>(1.0f);
const Board<WIDTH, LANES> board{memory, lane};
const auto packed = vectors + record * R::VECTORS_SIZE;

#define KEY_TOKENS(part) Tokens<WIDTH>(id.z, id.y, length, key_head, key_heads, part * ACROSS + lane, size)
#define GATE_TOKENS(part) Tokens<WIDTH>(id.z, id.y, length, id.x, heads, part * ACROSS + lane, size)
#define WRITE_HALF(tile, part, t, columns) \
  write_half_rows(packed + tile + (part * ACROSS + lane) / TILE * TILE_SIZE, lane % TILE, t, columns)
KEY_TOKENS(0).prefetch_channels(queries, size, lane);
KEY_TOKENS(0).prefetch_channels(keys, size, lane);
if (PER_CHANNEL) GATE_TOKENS(0).prefetch_channels(gates, size, lane);
if (KIND == RWKV7) KEY_TOKENS(0).prefetch_channels(probes, size, lane);
if (KIND == RWKV7) KEY_TOKENS(0).prefetch_channels(feedback_keys, size, lane);

Channels gate[PARTS][CHUNK], reader[R::READERS][PARTS][CHUNK], writer[R::WRITERS][PARTS][CHUNK], since_start[PARTS];
UNROLL for (int part = 0; part < PARTS; ++part) since_start[part] = one;

// Tokens are loaded a few steps ahead of their turn. After it, a reader holds its decay since the chunk began, and
// a writer its decay until the latest token.
GPU_UNROLL for (int t = -AHEAD; t < CHUNK; ++t) {
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int next = t + AHEAD;
    if (next >= CHUNK) break;
    gate[part][next] = PER_CHANNEL ? GATE_TOKENS(part).read(gates, next, 1.0f) : one;
    reader[QUERY][part][next] = KEY_TOKENS(part).read(queries, next);
    writer[0][part][next] = KEY_TOKENS(part).read(keys, next);
    if (KIND == DELTA) reader[R::READERS - 1][part][next] = writer[0][part][next];
    if (KIND == RWKV7) reader[R::READERS - 1][part][next] = KEY_TOKENS(part).read(probes, next);
    if (KIND == RWKV7) writer[R::FED_BACK][part][next] = KEY_TOKENS(part).read(feedback_keys, next);
  }
  if (t < 0) continue;

  UNROLL for (int w = 0; w < R::WRITERS; ++w) {
    GPU_UNROLL for (int s = 0; s <= t; ++s) {
      Channels sums[R::READERS] = {};
      UNROLL for (int part = 0; part < PARTS; ++part) {
        const Channels before = writer[w][part][s];
        if (s < t) writer[w][part][s] = before * gate[part][t];
        UNROLL for (int r = 0; r < R::READERS; ++r) {
          sums[r] = sums[r] + reader[r][part][t] * (R::gates_before(r, t) > t ? writer[w][part][s] : before);
        }
      }
      UNROLL for (int r = 0; r < R::READERS; ++r) {
        if (s < R::writes_before(r, t)) board.put(R::pair(r, w) * CHUNK + s, sums[r]);
      }
    }
  }
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const Channels before = since_start[part];
    since_start[part] = before * gate[part][t];
    UNROLL for (int r = 0; r < R::FIRST_WRITER; ++r) {
      reader[r][part][t] = reader[r][part][t] * (R::gates_before(r, t) > t ? since_start[part] : before);
      if (t % 8 == 7) WRITE_HALF(R::reader_tile(r, 0), part, t - 7, reader[r][part] + t - 7);
    }
  }

  board.wait();
  GPU_UNROLL for (int first = 0; first < R::PAIRS * CHUNK; first += LANES) {
    const int row = first + lane, pair = row / CHUNK, s = row % CHUNK;
    if (pair < R::PAIRS && s < R::writes_before(pair / R::WRITERS, t)) {
      scores[(record * R::PAIRS + pair) * TILE_SIZE + t * CHUNK + s] = board.total(row);
    }
  }
  board.wait();
}

UNROLL for (int part = 0; part < PARTS; ++part) {
  UNROLL for (int w = 0; w < R::WRITERS; ++w) {
    UNROLL for (int t = 0; t < CHUNK; t += 8) WRITE_HALF(R::writer_tile(w, 0), part, t, writer[w][part] + t);
  }
  if (PER_CHANNEL) write_pack(kept + record * R::PADDED_KEY + part * ACROSS + lane, since_start[part], WIDTH);
}
