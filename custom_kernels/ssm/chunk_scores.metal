#include "ssm/chunk.h"
// For one chunk: packs its readers and writers into `vectors`, and writes `scores` [pair, reading token, writing
// token] for the writes that each read can see. PER_CHANNEL, both include the decays, and `kept` gets the chunk's.
// Groups, of one SIMD group: (head, chunk, batch). The heads are the keys' unless PER_CHANNEL.

using R = Rule<KIND, PER_CHANNEL, KEY_TILES>;
using Channels = Pack<WIDTH>;
constexpr int ACROSS = WIDTH * LANES, PARTS = R::PADDED_KEY / ACROSS;
threadgroup float memory[R::PAIRS * CHUNK * Board<WIDTH, LANES>::PITCH];

const uint3 id = threadgroup_position_in_grid;
const uint lane = thread_index_in_simdgroup;
const int length = keys_shape[1], key_heads = HK ? HK : keys_shape[2], size = DK ? DK : keys_shape[3];
const int heads = H ? H : threadgroups_per_grid.x, key_head = id.x / (heads / key_heads);
const size_t record = (size_t(id.z) * heads + id.x) * threadgroups_per_grid.y + id.y;
const Channels one = filled<WIDTH>(1.0f);

#define KEY_TOKENS(part) Tokens<WIDTH>(id.z, id.y, length, key_head, key_heads, part * ACROSS + lane, size)
#define GATE(part, t) \
  (PER_CHANNEL ? Tokens<WIDTH>(id.z, id.y, length, id.x, heads, part * ACROSS + lane, size).read(gates, t, 1.0f) : one)

GPU_UNROLL for (int part = 0; part < PARTS; ++part) {
  Channels since[CHUNK + 1], until[CHUNK];
  since[0] = until[CHUNK - 1] = one;
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) since[t + 1] = since[t] * GATE(part, t);
  GPU_UNROLL for (int t = CHUNK - 1; t > 0; --t) until[t - 1] = until[t] * GATE(part, t);

  const int channel = part * ACROSS + lane;
  const auto tokens = KEY_TOKENS(part);
  const auto packed = vectors + record * R::VECTORS_SIZE + channel / TILE * TILE_SIZE;
  Channels columns[CHUNK];
#define PACK(offset, vector, decay)                                                          \
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) columns[t] = tokens.read(vector, t) * decay; \
  write_tile_rows(packed + offset, channel % TILE, columns)
  PACK(R::reader_tile(QUERY, 0), queries, since[t + 1]);
  PACK(R::writer_tile(0, 0), keys, until[t]);
  if (KIND == DELTA && PER_CHANNEL) {
    PACK(R::reader_tile(PROBE, 0), keys, since[t + 1]);
  }
  if (KIND == RWKV7) {
    PACK(R::reader_tile(PROBE, 0), probes, since[t]);
    PACK(R::writer_tile(R::FED_BACK, 0), feedback_keys, until[t]);
  }
  if (PER_CHANNEL) write_pack(kept + record * R::PADDED_KEY + channel, since[CHUNK], WIDTH);
}

const Board<WIDTH, LANES> board{memory, lane};
Channels written[CHUNK][R::WRITERS][PARTS];  // each decayed until now
GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
  Channels gate[PARTS], reader[2][PARTS];
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const auto tokens = KEY_TOKENS(part);
    gate[part] = GATE(part, t);
    reader[QUERY][part] = tokens.read(queries, t) * gate[part];
    written[t][0][part] = tokens.read(keys, t);
    reader[PROBE][part] = KIND == RWKV7 ? tokens.read(probes, t) : written[t][0][part] * gate[part];
    if (KIND == RWKV7) written[t][R::FED_BACK][part] = tokens.read(feedback_keys, t);
  }
  UNROLL for (int w = 0; w < R::WRITERS; ++w) {
    Channels own = {};
    UNROLL for (int part = 0; part < PARTS; ++part) own = own + KEY_TOKENS(part).read(queries, t) * written[t][w][part];
    board.put(R::pair(QUERY, w) * CHUNK + t, own);
    GPU_UNROLL for (int s = 0; s < t; ++s) {
      UNROLL for (int r = 0; r < R::READERS; ++r) {
        Channels sum = reader[r][0] * written[s][w][0];
        UNROLL for (int part = 1; part < PARTS; ++part) sum = sum + reader[r][part] * written[s][w][part];
        board.put(R::pair(r, w) * CHUNK + s, sum);
      }
      UNROLL for (int part = 0; part < PARTS; ++part) written[s][w][part] = written[s][w][part] * gate[part];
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
