#include "ssm/chunk_walk.h"
// A SIMD group carries 16 rows of one head's state through every chunk. Rows never meet, and the state stays in
// the registers that the matrix units sum into. With KEYS_FIRST, `initial` and `last` are [key, value channel].
//
// With REVERSE it carries the state's cotangent from the last chunk to the first: `values` are the outputs'
// cotangents, and `outputs` the values' gradient. With SAVE it also writes for chunk_grad, by [batch, segment, head,
// tile of rows], the state on entering each segment and what each chunk writes. Then only REVERSE has results.
// Groups: (block of rows, head, batch).

using R = Rule<KIND, PER_CHANNEL, KEY_TILES>;
constexpr bool EXACT = is_same_v<Packed, float>;
constexpr int READS = REVERSE ? R::WRITERS : R::READERS, WRITES = REVERSE ? R::READERS : R::WRITERS;
constexpr int DECAYS = PER_CHANNEL ? R::PADDED_KEY : 0, DIRECTION = REVERSE ? -1 : 1;
constexpr int VECTORS = R::VECTORS_SIZE;
constexpr int STAGES = stages_for(VECTORS * sizeof(Packed) + (R::MIXERS_SIZE + DECAYS) * 4, 384);

const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const Lane lane(thread_index_in_simdgroup);
const int length = values_shape[1], heads = H ? H : values_shape[2], width = DV ? DV : values_shape[3];
const int size = DK ? DK : initial_shape[KEYS_FIRST ? 2 : 3];
const int packed_heads = vectors_shape[1], chunks = vectors_shape[2];
const int row_tile = id.x * (THREADS / LANES) + simdgroup_index_in_threadgroup, row_tiles = (width + TILE - 1) / TILE;
const int head = id.y, first_row = row_tile * TILE, first_chunk = REVERSE ? chunks - 1 : 0;

const size_t record = (size_t(id.z) * heads + head) * chunks + first_chunk;
const size_t shared = (size_t(id.z) * packed_heads + head / (heads / packed_heads)) * chunks + first_chunk;
Stream<Packed, VECTORS, DIRECTION * VECTORS, STAGES, 'v'> vector_stream{vectors + shared * VECTORS};
Stream<float, R::MIXERS_SIZE, DIRECTION * R::MIXERS_SIZE, STAGES, 'm'> mixer_stream{mixers + record * R::MIXERS_SIZE};
Stream<float, DECAYS, DIRECTION * DECAYS, STAGES, 'k'> kept_stream{kept + record * DECAYS};
start_streams<THREADS>(chunks, worker, vector_stream, mixer_stream, kept_stream);

// One SIMD group prefetches for all whose rows share a cache line.
const bool starts_line = first_row * sizeof(Value) % 128 == 0;
ValueCursor cursor(id.z, first_chunk, length, head, heads, first_row, width, lane);
Run<Value, HELD_ROWS> next_values[HELD_COLUMNS];
cursor.read(next_values, values, 0);

const size_t own_state = (size_t(id.z) * heads + head) * width * size;
const int row_stride = KEYS_FIRST ? 1 : size, column_stride = KEYS_FIRST ? width : 1;
Tile state[KEY_TILES];
GPU_UNROLL for (int j = 0; j < KEY_TILES; ++j) {
  FOR_HELD(r, c) {
    const int row = first_row + lane.paired_row(r), column = j * TILE + lane.column(c);
    const bool inside = row < width && column < size;
    state[j].value[c][r] = inside ? initial[own_state + (row * row_stride + column * column_stride)] : 0.0f;
  }
}

for (int step = 0; step < chunks; ++step, cursor.move(DIRECTION)) {
  const uint chunk = first_chunk + DIRECTION * step;
  advance_streams<THREADS>(step, chunks, worker, vector_stream, mixer_stream, kept_stream);
  const auto vector = vector_stream.record(step);
  const auto mixer = mixer_stream.record(step);

  Tile input;
  FOR_HELD(r, c) input.value[c][r] = next_values[c].at(r);
  if (step + 1 < chunks) cursor.read(next_values, values, DIRECTION);
  if (starts_line && step + LOOK_AHEAD < chunks) cursor.prefetch_tokens(values, DIRECTION * LOOK_AHEAD);

  const bool saving = SAVE && row_tile < row_tiles;
  const size_t saved = ((size_t(id.z) * (chunks / SEGMENT) + chunk / SEGMENT) * heads + head) * row_tiles + row_tile;
  if (saving && step % SEGMENT == 0) {
    GPU_UNROLL for (int j = 0; j < KEY_TILES; ++j) {
      write_tile(saved_states + (saved * KEY_TILES + j) * TILE_SIZE, state[j], lane);
    }
  }

  Tile read[READS] = {};
  GPU_UNROLL for (int j = 0; j < KEY_TILES; ++j) {
    const Left<Packed, EXACT> rows(state[j]);
    UNROLL for (int i = 0; i < READS; ++i) {
      add_product(read[i], rows, right_factor<false>(vector + R::tile_of(REVERSE, i, j), lane));
    }
    if (PER_CHANNEL) scale_columns(state[j], kept_stream.record(step) + j * TILE, 1.0f, lane);
    else decay_by_head<R, KIND == MAMBA2 && EXACT>(state[j], mixer);
  }
  UNROLL for (int i = 0; i < READS; ++i) {
    if (REVERSE) R::scale_for_writer(read[i], mixer, lane);
    else R::scale_for_reader(read[i], i, mixer, lane);
  }

  Mixed mixed;
  if (REVERSE) mixed = mixed_backwards<R, KIND, EXACT>(input, read, mixer, lane);
  else mixed = mixed_forwards<R, KIND, EXACT, false>(input, read, mixer, lane);

  UNROLL for (int i = 0; i < WRITES; ++i) {
    Tile written = mixed.written[i];
    const size_t saved_tile = (saved * SEGMENT + chunk % SEGMENT) * WRITES + i;
    if (saving) write_tile(saved_writes + saved_tile * TILE_SIZE, written, lane);
    if (REVERSE) R::scale_for_reader(written, i, mixer, lane);
    else R::scale_for_writer(written, mixer, lane);
    // MAMBA2 has few other roundings, so this one would show.
    const Left<Packed, EXACT || KIND == MAMBA2> columns(written);
    GPU_UNROLL for (int j = 0; j < KEY_TILES; ++j) {
      add_product(state[j], columns, right_factor<true>(vector + R::tile_of(!REVERSE, i, j), lane));
    }
  }

  if (!REVERSE && SAVE) continue;
  if (!REVERSE && !all_finite(mixed.output)) mixed = mixed_forwards<R, KIND, EXACT, true>(input, read, mixer, lane);
  cursor.write(outputs, mixed.output);
}

if (SAVE && !REVERSE) return;
GPU_UNROLL for (int j = 0; j < KEY_TILES; ++j) {
  FOR_HELD(r, c) {
    const int row = first_row + lane.paired_row(r), column = j * TILE + lane.column(c);
    const bool inside = row < width && column < size;
    if (inside) last[own_state + (row * row_stride + column * column_stride)] = state[j].value[c][r];
  }
}
