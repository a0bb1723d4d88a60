#include "common/tile.h"
#include "ssm/ssm_chunk.h"
// A team of heads' share of the gradient of a scan's queries: c going forwards, b in reverse. They
// read the chunk's starting state, and meet the keys in the scores.
// Groups: (team * tile of N, tile of time, batch).

threadgroup float panels[TILE_PANELS];
threadgroup float sums[DECAYS_SIZE];
threadgroup float weights[TILE];

const int length = partner_shape[1], heads = H ? H : partner_shape[2], width = P ? P : partner_shape[3];
const int groups = G ? G : keys_shape[2], size = N ? N : keys_shape[3], teams = dscores_shape[2];
const uint3 id = threadgroup_position_in_grid;
const uint worker = thread_index_in_threadgroup;
const int share = id.x / tiles_in(size), column = id.x % tiles_in(size) * TILE;
const int index = id.y / (CHUNK / TILE), row = id.y % (CHUNK / TILE) * TILE;
const size_t block = size_t(id.z) * chunks_in(length) + index;
const Team team(share, teams, heads, groups);
const Chunk<REVERSE> chunk(id.z, index, length);
const Decays<REVERSE> decays(sums);

Tile<THREADS> tile(worker);
for (int head = team.first_head; head < team.end_head; ++head) {
  decays.template measure<LANES>(chunk.of(dt, head, heads, 1), a[head], worker);
  for (int i = worker; i < TILE; i += THREADS) {
    weights[i] = decays.since_start(row + i) * decays.output_scale(row + i);
  }
  tile.add_product(
      panels,
      chunk.of(partner, head, heads, width).from(row, 0),
      row_major(starts + (block * heads + head) * size * width, size, width).from(column, 0),
      Weighted<true>{weights});
}

auto pairs = chunk.pairs(dscores + (block * teams + share) * CHUNK * CHUNK).from(row, 0);
pairs.columns = min(chunk.count, row + TILE);
tile.add_product(panels, pairs, chunk.of(keys, team.group, groups, size).transposed().from(column, 0), NotLater{row});
tile.write(chunk.of(dqueries, share, teams, size).from(row, column));
