#include "common/tile.h"
#include "ssm/ssm_chunk.h"
// scores[t, s] = c[t] . b[s] for the tokens s <= t of each chunk. Every head of a group shares them.
// Groups: (group * 3 tiles of the lower triangle, chunk, batch).

threadgroup float panels[TILE_PANELS];

const int length = b_shape[1], groups = G ? G : b_shape[2], size = N ? N : b_shape[3];
const uint3 id = threadgroup_position_in_grid;
const int group = id.x / 3, row = id.x % 3 > 0 ? TILE : 0, column = id.x % 3 > 1 ? TILE : 0;
const Chunk<false> chunk(id.z, id.y, length);
if (row >= chunk.count) return;

Tile<THREADS> tile(thread_index_in_threadgroup);
tile.add_product(
    panels,
    chunk.of(c, group, groups, size).from(row, 0),
    chunk.of(b, group, groups, size).from(column, 0),
    Unweighted{});
const size_t block = (size_t(id.z) * chunks_in(length) + id.y) * groups + group;
tile.write(chunk.pairs(scores + block * CHUNK * CHUNK).from(row, column));
