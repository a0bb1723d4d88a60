#include "common/tile.h"
#include "ssm/ssm_chunk.h"
// A tile of one head's outputs: what the chunk's starting state and its earlier positions give, plus
// the position's own term and the skip d. Groups: (head * tile of P, tile of time, batch).
//
// With DOTS it also writes, per token and tile of P, the products with `partner` that the gradients
// of dt, a and d need: of the earlier terms, of the own term, and of the values. Keeping the own term
// apart matters: it would cancel in the gradient of a, and take a fast-decaying head's digits with it.

threadgroup float panels[TILE_PANELS];
threadgroup float sums[DECAYS_SIZE];
threadgroup float weights[TILE];

const int length = values_shape[1], heads = H ? H : values_shape[2], width = P ? P : values_shape[3];
const int groups = G ? G : queries_shape[2], size = N ? N : queries_shape[3];
const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const int head = id.x / tiles_in(width), group = head / (heads / groups);
const int index = id.y / (CHUNK / TILE), row = id.y % (CHUNK / TILE) * TILE, column = id.x % tiles_in(width) * TILE;
const size_t block = size_t(id.z) * chunks_in(length) + index;
const Chunk<REVERSE> chunk(id.z, index, length);
const Decays<REVERSE> decays(sums);

decays.template measure<LANES>(chunk.of(dt, head, heads, 1), a[head], worker);
for (int i = worker; i < TILE; i += THREADS) weights[i] = decays.since_start(row + i);

Tile<THREADS> tile(worker);
tile.add_product(
    panels,
    chunk.of(queries, group, groups, size).from(row, 0),
    row_major(starts + (block * heads + head) * size * width, size, width).transposed().from(column, 0),
    Weighted<true>{weights});

auto pairs = chunk.pairs(scores + (block * groups + group) * CHUNK * CHUNK).from(row, 0);
pairs.columns = min(chunk.count, row + TILE);
const auto inputs = chunk.of(values, head, heads, width).from(0, column);
tile.add_product(panels, pairs, inputs.transposed(), EarlierOnly<REVERSE>{decays, row});

const float skip = d[head];
TILE_LOOP for (int r = 0; r < tile.ROWS; ++r) {
  const int position = row + tile.row(r);
  const float own_score = pairs.at(tile.row(r), position);
  const float gain = own_score * decays.dt[position] + skip, scale = decays.output_scale(position);
  float earlier_dot = 0.0f, value_dot = 0.0f;
  TILE_LOOP for (int c = 0; c < tile.COLUMNS; ++c) {
    const float value = inputs.at(position, tile.column(c));
    if (DOTS) {
      const float other = chunk.of(partner, head, heads, width).at(position, column + tile.column(c));
      earlier_dot += other * tile.value[r][c];
      value_dot += other * value;
    }
    tile.value[r][c] = scale * tile.value[r][c] + gain * value;
  }
  if (DOTS) {
    earlier_dot = tile.row_total(earlier_dot);
    value_dot = tile.row_total(value_dot);
    if (tile.column(0) == 0 && position < chunk.count) {
      device float* found = chunk.of(dots, id.x, heads * tiles_in(width), 3).from(position, 0).data;
      found[0] = earlier_dot;
      found[1] = own_score * value_dot;
      found[2] = value_dot;
    }
  }
}
// The forward pass that the gradient repeats is wanted for its dots alone.
if (REVERSE || !DOTS) tile.write(chunk.of(out, head, heads, width).from(row, column));
