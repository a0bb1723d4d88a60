#include "common/tile.h"
#include "ssm/ssm_chunk.h"
// A team of heads' share of the gradient of the scores: dy[t] . x[s] times the decay from s to t.
// Groups: (team * 3 tiles of the lower triangle, chunk, batch).

threadgroup float panels[TILE_PANELS];
threadgroup float sums[DECAYS_SIZE];

const int length = x_shape[1], heads = H ? H : x_shape[2], width = P ? P : x_shape[3];
const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const int row = id.x % 3 > 0 ? TILE : 0, column = id.x % 3 > 1 ? TILE : 0;
const Team team(id.x / 3, teams, heads, groups);
const Chunk<false> chunk(id.z, id.y, length);
const Decays<false> decays(sums);
if (row >= chunk.count) return;

Tile<THREADS> total(worker);
for (int head = team.first_head; head < team.end_head; ++head) {
  decays.template measure<LANES>(chunk.of(dt, head, heads, 1), a[head], worker);
  Tile<THREADS> tile(worker);
  tile.add_product(
      panels,
      chunk.of(dy, head, heads, width).from(row, 0),
      chunk.of(x, head, heads, width).from(column, 0),
      Unweighted{});
  TILE_LOOP for (int r = 0; r < tile.ROWS; ++r) {
    TILE_LOOP for (int c = 0; c < tile.COLUMNS; ++c) {
      const int later = row + tile.row(r), earlier = column + tile.column(c);
      const float decayed = tile.value[r][c] * decays.between(earlier, later);
      total.value[r][c] += earlier <= later ? decayed : 0.0f;
    }
  }
}
const size_t block = (size_t(id.z) * chunks_in(length) + id.y) * teams + id.x / 3;
total.write(chunk.pairs(dscores + block * CHUNK * CHUNK).from(row, column));
