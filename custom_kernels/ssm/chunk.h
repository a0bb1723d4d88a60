#include "common/tile_stream.h"
// What the chunked scans share. Each has a state S of [value channel, key channel], which at every token decays
// by a gate and gains outer products of a value and a key. Vectors that multiply S are readers, and keys are writers.
//
//            state                                    feedback f             output
//   MAMBA2   S exp(a dt) + v (dt k)'                                         S q + d v
//   DELTA    S gate + f (beta k)'                     v - (S gate) k         S q
//   RWKV7    S gate + v k' + f (feedback key)'        S probe, before decay  S q
//
// dt and beta are a key's "strength". Within a chunk of 16 tokens all of this is products of tiles:
//
//   chunk_scores   packs readers and writers as tiles, and multiplies each reader with each earlier writer
//   chunk_solve    turns those scores into each head's mixing matrices, and solves for the feedback
//   chunk_walk     carries S, in registers, through the chunks; or its cotangent, from the last to the first
//   chunk_grad     finds the other gradients from what those two walks saved
//
// A decay is always a product of gates, never a ratio or a difference of logarithms. So a gate may be 0, and
// gradients have no terms that cancel.

#define CHUNK TILE
#define SEGMENT 4  // chunks from one saved state to the next

#define MAMBA2 0
#define DELTA 1
#define RWKV7 2

// Readers are numbered thus. Writer 0 is the key, and the last writer is the one that takes the feedback.
#define QUERY 0
#define PROBE 1

// PER_CHANNEL: each key channel has its own gate, and packed vectors include their decays. Otherwise a head has
// one gate, decays are applied to the tiles' columns, and heads with the same keys share packed vectors.
template <int KIND, bool PER_CHANNEL, int KEY_TILES>
struct Rule {
  enum {
    READERS = KIND == MAMBA2 ? 1 : 2,
    WRITERS = KIND == RWKV7 ? 2 : 1,
    PAIRS = READERS * WRITERS,
    FED_BACK = WRITERS - 1,
    SCALED = KIND != RWKV7,  // tiles' columns may need scaling, by a decay, a strength or a sign
    PADDED_KEY = KEY_TILES * TILE,

    // A chunk's packed vectors: readers, then writers, each as KEY_TILES tiles of [channel, token].
    FIRST_WRITER = PER_CHANNEL ? READERS : 1,
    VECTORS_SIZE = (FIRST_WRITER + WRITERS) * KEY_TILES * TILE_SIZE,

    // A chunk's mixers: a tile of [reading token, writing token] for each pair, then these.
    SINCE_START = PAIRS * TILE_SIZE,  // each token's decay since the chunk began
    UNTIL_END = SINCE_START + CHUNK,  // its decay until the chunk ends, times its strength
    GATES = UNTIL_END + CHUNK,
    STRENGTHS = GATES + CHUNK,
    KEPT = STRENGTHS + CHUNK,  // the whole chunk's decay
    SMALL_CHANGE = KEPT + 1,  // that less one, where it is so near one that rounding matters; else 0
    MIXERS_SIZE = KEPT + 8,
  };

  static constexpr int pair(int reader, int writer) { return reader * WRITERS + writer; }

  // Where packed tiles lie. Going backwards, writers do the reading and readers the writing.
  static constexpr int reader_tile(int reader, int tile) { return (reader * KEY_TILES + tile) * TILE_SIZE; }
  static constexpr int writer_tile(int writer, int tile) { return reader_tile(FIRST_WRITER + writer, tile); }
  static constexpr int tile_of(bool writer, int i, int j) { return writer ? writer_tile(i, j) : reader_tile(i, j); }

  static constexpr float sign(int reader) { return KIND == DELTA && reader == PROBE ? -1.0f : 1.0f; }

  // How many of a chunk's gates and writes come before token t reads.
  static constexpr int gates_before(int reader, int t) { return KIND == RWKV7 && reader == PROBE ? t : t + 1; }
  static constexpr int writes_before(int reader, int t) { return reader == PROBE ? t : t + 1; }

  // These complete a tile whose columns are tokens, if it is or will be multiplied by packed vectors.
  template <typename Mixers>
  static METAL_FUNC void scale_for_reader(thread Tile& tile, int reader, Mixers mixers, Lane lane) {
    if (!PER_CHANNEL) scale_columns(tile, mixers + SINCE_START, sign(reader), lane);
    else if (sign(reader) < 0) FOR_HELD(r, c) tile.value[c][r] = -tile.value[c][r];
  }

  template <typename Mixers>
  static METAL_FUNC void scale_for_writer(thread Tile& tile, Mixers mixers, Lane lane) {
    if (KIND != RWKV7) scale_columns(tile, mixers + UNTIL_END, 1.0f, lane);
  }
};

// One thread's channels of one head, in a chunk of a [batch, length, heads, size] array. Past the array's edges
// it reads zeros, or gates of one, and writes nothing.
template <int WIDTH>
struct Tokens {
  size_t origin;
  int stride, count, width;

  Tokens(uint batch, int chunk, int length, int head, int heads, int channel, int size) thread
      : origin(((size_t(batch) * length + chunk * CHUNK) * heads + head) * size + channel),
        stride(heads * size),
        count(channel < size ? length - chunk * CHUNK : 0),
        width(WIDTH == 1 ? 1 : size - channel) {}

  template <typename Pointer>
  METAL_FUNC Pack<WIDTH> read(Pointer data, int t, float outside = 0.0f) const thread {
    return t < count ? read_pack<WIDTH>(data + origin + long(t) * stride, width) : filled<WIDTH>(outside);
  }

  // A SIMD group asks for `channels` of every token, from its first lane's channel on.
  template <typename Pointer>
  METAL_FUNC void prefetch_channels(Pointer data, int channels, int lane) const thread {
    constexpr int LINE = 128 / sizeof(data[0]);
    const int t = lane % CHUNK;
    for (int c = lane / CHUNK * LINE; c < channels && t < count; c += 2 * LINE) {
      prefetch(data + (origin - lane) + long(t) * stride + c);
    }
  }

  template <typename T>
  METAL_FUNC void write(device T* data, int t, Pack<WIDTH> x) const thread {
    if (t < count) write_pack(data + origin + long(t) * stride, x, width);
  }
};

// A SIMD group's threadgroup memory, as rows with a place for each of its channels. The padding spreads
// accesses to a column over the banks.
template <int WIDTH, int LANES>
struct Board {
  enum { PITCH = LANES == 1 ? WIDTH : LANES + 4 };
  threadgroup float* memory;
  uint lane;

  METAL_FUNC void put(int row, Pack<WIDTH> x) const thread {
    UNROLL for (int i = 0; i < WIDTH; ++i) memory[row * PITCH + lane + i] = x.part[i];
  }

  METAL_FUNC Pack<WIDTH> get(int row) const thread {
    PACK_OF(memory[row * PITCH + lane + i]);
  }

  METAL_FUNC float total(int row) const thread {
    float sums[4] = {};
    UNROLL for (int i = 0; i < WIDTH * LANES; i += 4) {
      float parts[4];
      read_aligned<4>(parts, memory + row * PITCH + i);
      UNROLL for (int j = 0; j < 4; ++j) sums[j] += parts[j];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  METAL_FUNC void wait() const thread {
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
};
