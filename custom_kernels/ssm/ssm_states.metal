#include "common/tile.h"
#include "ssm/ssm_chunk.h"
// Carries a tile of one head's [N, P] state along the sequence, leaving it at the start of each chunk.
// With SWAPPED, `initial` and `last` are [P, N]. Groups: (tile, head, batch).
//
// With APART, a group takes one chunk from a zero state, and ssm_carry joins them: `starts` gets what each
// chunk adds, and `last` [batch, chunk, head] how much it keeps. Groups: (tile, head, batch * chunk).

threadgroup float panels[TILE_PANELS];
threadgroup float sums[DECAYS_SIZE];
threadgroup float weights[CHUNK];

const int length = values_shape[1], heads = H ? H : values_shape[2], width = P ? P : values_shape[3];
const int groups = G ? G : keys_shape[2], size = N ? N : keys_shape[3], chunks = chunks_in(length);
const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const int head = id.y, row = id.x / tiles_in(width) * TILE, column = id.x % tiles_in(width) * TILE;
const int batch = APART ? id.z / chunks : id.z;
const size_t own = (size_t(batch) * heads + head) * size * width;
const Decays<REVERSE> decays(sums);

Tile<THREADS> state(worker);
if (!APART) state.read(stored<SWAPPED>(initial + own, size, width).from(row, column));

for (int visited = 0; visited < chunks; ++visited) {
  const int index = APART ? id.z % chunks : REVERSE ? chunks - 1 - visited : visited;
  const Chunk<REVERSE> chunk(batch, index, length);
  const size_t block = (size_t(batch) * chunks + index) * heads + head;
  const auto saved = row_major(starts + block * size * width, size, width).from(row, column);
  if (!APART) state.write(saved);

  decays.template measure<LANES>(chunk.of(dt, head, heads, 1), a[head], worker);
  for (int i = worker; i < CHUNK; i += THREADS) weights[i] = decays.until_end(i);
  const float kept = decays.span(0, CHUNK);
  TILE_LOOP for (int r = 0; r < state.ROWS; ++r) {
    TILE_LOOP for (int c = 0; c < state.COLUMNS; ++c) state.value[r][c] *= kept;
  }
  state.add_product(
      panels,
      chunk.of(keys, head / (heads / groups), groups, size).transposed().from(row, 0),
      chunk.of(values, head, heads, width).transposed().from(column, 0),
      Weighted<false>{weights});
  if (APART) {
    state.write(saved);
    if (id.x == 0 && worker == 0) last[block] = kept;
    return;
  }
}

state.write(stored<SWAPPED>(last + own, size, width).from(row, column));
