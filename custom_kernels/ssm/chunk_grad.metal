#include "ssm/team_gradient.h"
// The gradients of readers, writers and gates, from what the two walks saved. A SIMD group takes one chunk and one
// block of key channels, for each of a team of heads that share their keys. It brings the segment's first state
// forwards to its chunk, and the last state's cotangent backwards.
//
// The vectors' gradients are [batch, length, team, size], summed over the team. `dscalars` [batch, chunk, head,
// block, 3, token] gets shares of the gradients of a head's one gate, of the strength, and of MAMBA2's d.
// For MAMBA2 the first is that of the gate's logarithm.
// Groups: (team * block * chunk of the segment / SIMD groups, segment, batch).

using R = Rule<KIND, PER_CHANNEL, KEY_TILES>;
using Channels = Pack<WIDTH>;
// A saved state has been rounded once already. A second rounding would show in RWKV7, whose other factors have none.
using Factor = Left<Packed, is_same_v<Packed, float> || KIND == RWKV7>;
constexpr int BLOCK = WIDTH * LANES / TILE, BLOCKS = KEY_TILES / BLOCK, SIMDS = THREADS / LANES;
constexpr bool AS_TILES = !PER_CHANNEL && LANES > 1;
constexpr int STATE_SIZE = KEY_TILES * TILE_SIZE;
constexpr int VALUES_SIZE = SEGMENT * R::WRITERS * TILE_SIZE, DREADS_SIZE = SEGMENT * R::READERS * TILE_SIZE;
constexpr int ROWS_SIZE = CHUNK * Board<WIDTH, LANES>::PITCH, OVERLAPS_SIZE = R::PAIRS * TILE_SIZE;
constexpr int BOARD_SIZE = ROWS_SIZE > OVERLAPS_SIZE ? ROWS_SIZE : OVERLAPS_SIZE;
constexpr int STAGE_SIZE = VALUES_SIZE + DREADS_SIZE + 2 * BLOCK * TILE_SIZE;
constexpr int STAGES = stages_for(STAGE_SIZE * sizeof(Packed), SIMDS * BOARD_SIZE * 4 + 128);
threadgroup float memory[SIMDS * BOARD_SIZE];

const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const Lane lane(thread_index_in_simdgroup);
const Board<WIDTH, LANES> board{memory + simdgroup_index_in_threadgroup * BOARD_SIZE, thread_index_in_simdgroup};
const int length = keys_shape[1], key_heads = HK ? HK : keys_shape[2], size = DK ? DK : keys_shape[3];
const int heads = H ? H : starts_shape[2], row_tiles = starts_shape[3], chunks = starts_shape[1] * SEGMENT;
const int teams = TEAMS ? TEAMS : threadgroups_per_grid.x * SIMDS / (BLOCKS * SEGMENT), team_size = heads / teams;
// The broadcast tells the compiler that all lanes take the same branches.
const int own = simd_broadcast((id.x * SIMDS + simdgroup_index_in_threadgroup) % SEGMENT, 0);
const int block = id.x * SIMDS / SEGMENT % BLOCKS, team = id.x * SIMDS / SEGMENT / BLOCKS;
const int chunk = id.y * SEGMENT + own, first_head = team * team_size, key_head = first_head / (heads / key_heads);
const int first_tile = block * BLOCK, channel = first_tile * TILE + thread_index_in_simdgroup;

const size_t saved = ((size_t(id.z) * starts_shape[1] + id.y) * heads + first_head) * row_tiles;
const size_t saved_block = saved * STATE_SIZE + first_tile * TILE_SIZE;
Stream<Packed, BLOCK * TILE_SIZE, STATE_SIZE, STAGES, 's'> start_stream{starts + saved_block};
Stream<Packed, BLOCK * TILE_SIZE, STATE_SIZE, STAGES, 'e'> dend_stream{dends + saved_block};
Stream<Packed, VALUES_SIZE, VALUES_SIZE, STAGES, 'v'> value_stream{values + saved * VALUES_SIZE};
Stream<Packed, DREADS_SIZE, DREADS_SIZE, STAGES, 'd'> dread_stream{dreads + saved * DREADS_SIZE};
const int steps = team_size * row_tiles;
start_streams<THREADS>(steps, worker, start_stream, dend_stream, value_stream, dread_stream);

const Tokens<WIDTH> key_tokens(id.z, chunk, length, key_head, key_heads, channel, size);
const Tokens<WIDTH> team_tokens(id.z, chunk, length, team, teams, channel, size);
if (!AS_TILES) key_tokens.prefetch_channels(queries, 1, board.lane);
if (!AS_TILES) key_tokens.prefetch_channels(keys, 1, board.lane);
if (KIND == RWKV7) key_tokens.prefetch_channels(probes, 1, board.lane);
if (KIND == RWKV7) key_tokens.prefetch_channels(feedback_keys, 1, board.lane);
Channels dquery[CHUNK] = {}, dkey[CHUNK] = {};
TeamGradient<R, BLOCK> team_gradient = {};
const size_t team_record = (size_t(id.z) * key_heads + key_head) * chunks + chunk;
const auto team_vectors = vectors + team_record * R::VECTORS_SIZE + first_tile * TILE_SIZE;
const auto team_scores = scores + team_record * R::PAIRS * TILE_SIZE;
if (AS_TILES && block == 0 && board.lane < R::PAIRS * TILE_SIZE / 32) prefetch(team_scores + board.lane * 32);

for (int head = first_head, step = 0; step < steps; ++head) {
  const size_t first_record = (size_t(id.z) * heads + head) * chunks + id.y * SEGMENT;
  const size_t packed_head = PER_CHANNEL ? size_t(id.z) * heads + head : size_t(id.z) * key_heads + key_head;
  const size_t first_shared = packed_head * chunks + id.y * SEGMENT;

  const auto mixer = mixers + (first_record + own) * R::MIXERS_SIZE;
  const Tokens<WIDTH> head_tokens(id.z, chunk, length, head, heads, channel, size);
  // The next head's scales, and this one's gates, arrive during the products.
  if (step + row_tiles < steps) prefetch(mixer + chunks * R::MIXERS_SIZE + R::SINCE_START + board.lane % 3 * 32);
  if (PER_CHANNEL) head_tokens.prefetch_channels(gates, 1, board.lane);

  Passage<R, Packed, PER_CHANNEL, BLOCK> passages[SEGMENT - 1];
  GPU_UNROLL for (int i = 0; i < SEGMENT - 1; ++i) {
    const size_t record = first_record + passed(i, own), shared = first_shared + passed(i, own);
    passages[i].prepare(
        i >= own,
        vectors + shared * R::VECTORS_SIZE + first_tile * TILE_SIZE,
        mixers + record * R::MIXERS_SIZE,
        kept + PER_CHANNEL * (record * R::PADDED_KEY + first_tile * TILE),
        lane);
  }

  Products<R, Factor, BLOCK> products = {};
  for (const int end = step + row_tiles; step < end; ++step) {
    advance_streams<THREADS>(step, steps, worker, start_stream, dend_stream, value_stream, dread_stream);
    const auto start = start_stream.record(step), dend = dend_stream.record(step);
    const auto value = value_stream.record(step), dread = dread_stream.record(step);
    if (own == 0) products.template add<0>(passages, start, dend, value, dread, lane);
    else if (own == 1) products.template add<1>(passages, start, dend, value, dread, lane);
    else if (own == 2) products.template add<2>(passages, start, dend, value, dread, lane);
    else products.template add<3>(passages, start, dend, value, dread, lane);
  }

  const auto dscalar = dscalars + (((size_t(id.z) * chunks + chunk) * heads + head) * BLOCKS + block) * 3 * CHUNK;
  if (KIND != RWKV7) {
    FOR_HELD(r, c) {
      const float dskip = KIND == MAMBA2 && block == 0 ? products.overlaps[0].value[c][r] : 0.0f;
      if (lane.row(r) == lane.column(c)) dscalar[2 * CHUNK + lane.row(r)] = dskip;
    }
  }
  ChannelGradient<WIDTH, R::WRITERS> gradient = {};
  if (AS_TILES) {
    team_gradient.add(gradient, products, team_vectors, team_scores, mixer, block == 0, board, lane);
    write_scalars<KIND>(dscalar, gradient, gradient.dwriter[0], board);
    continue;
  }

  // From here on a thread has its own channels.
  float head_gate[CHUNK], strength[CHUNK];
  read_aligned<CHUNK>(head_gate, mixer + R::GATES);
  read_aligned<CHUNK>(strength, mixer + R::STRENGTHS);
  Channels reader[R::READERS][CHUNK];
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
    reader[QUERY][t] = key_tokens.read(queries, t);
    if (KIND == RWKV7) reader[R::READERS - 1][t] = key_tokens.read(probes, t);
    gradient.gate[t] = PER_CHANNEL ? head_tokens.read(gates, t, 1.0f) : filled<WIDTH>(head_gate[t]);
    gradient.writer[0][t] = (KIND == RWKV7 ? 1.0f : strength[t]) * key_tokens.read(keys, t);
    if (KIND == RWKV7) gradient.writer[R::FED_BACK][t] = key_tokens.read(feedback_keys, t);
  }

  // The next chunk reads the last state whole.
  Channels overlap[R::WRITERS][CHUNK], start[R::READERS][CHUNK], passing = {};
  deal<BLOCK>(start[0], products.through, board, lane);
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) passing = passing + start[0][t];
  UNROLL for (int w = 0; w < R::WRITERS; ++w) deal<BLOCK>(overlap[w], products.to_end[w], board, lane);
  gradient.add_read(filled<WIDTH>(1.0f), passing, overlap, CHUNK, CHUNK);

  UNROLL for (int r = 0; r < R::READERS; ++r) deal<BLOCK>(start[r], products.from_start[r], board, lane);
  post<R::PAIRS>(products.overlaps, board, lane);
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
    UNROLL for (int r = 0; r < R::READERS; ++r) {
      UNROLL for (int w = 0; w < R::WRITERS; ++w) {
        const auto row = board.memory + R::pair(r, w) * TILE_SIZE + t * CHUNK;
        GPU_UNROLL for (int s = 0; s <= t; ++s) overlap[w][s] = filled<WIDTH>(row[s]);
      }
      if (KIND == DELTA && r == PROBE) reader[r][t] = R::sign(r) * key_tokens.read(keys, t);
      const Channels dreader =
          gradient.add_read(reader[r][t], start[r][t], overlap, R::gates_before(r, t), R::writes_before(r, t));
      if (r == QUERY) dquery[t] = dquery[t] + dreader;
      else if (KIND == DELTA) dkey[t] = dkey[t] + R::sign(r) * dreader;
      else team_tokens.write(dprobes, t, dreader);
    }
  }

  Channels dstrength[CHUNK];
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
    dstrength[t] = key_tokens.read(keys, t) * gradient.dwriter[0][t];
    dkey[t] = dkey[t] + (KIND == RWKV7 ? 1.0f : mixer[R::STRENGTHS + t]) * gradient.dwriter[0][t];
    if (KIND == RWKV7) team_tokens.write(dfeedback_keys, t, gradient.dwriter[R::FED_BACK][t]);
    if (PER_CHANNEL) head_tokens.write(dgates, t, gradient.dgate[t]);
  }
  if (KIND != RWKV7) write_scalars<KIND>(dscalar, gradient, dstrength, board);
}

if (AS_TILES) team_gradient.finish(dquery, dkey, team_vectors, board, lane);
GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
  team_tokens.write(dqueries, t, dquery[t]);
  team_tokens.write(dkeys, t, dkey[t]);
}
