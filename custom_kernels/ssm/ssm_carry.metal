#include "common/tile.h"
#include "ssm/ssm_chunk.h"
// Joins chunks that ssm_states took APART, and gives the results that it otherwise would. A thread carries
// one element of the state. Groups: (block of N * P, head, batch).

const int chunks = added_shape[1], heads = added_shape[2], size = added_shape[3], width = added_shape[4];
const uint3 id = threadgroup_position_in_grid;
const int element = id.x * THREADS + thread_index_in_threadgroup, n = element / width, p = element % width;
if (n >= size) return;
const size_t own = (size_t(id.z) * heads + id.y) * size * width;

constexpr int AHEAD = 8;  // loads in flight
float state = stored<SWAPPED>(initial + own, size, width).at(n, p);
for (int visited = 0; visited < chunks; visited += AHEAD) {
  size_t block[AHEAD];
  float factor[AHEAD], term[AHEAD];
  GPU_UNROLL for (int i = 0; i < AHEAD; ++i) {
    const int index = min(visited + i, chunks - 1);
    block[i] = (size_t(id.z) * chunks + (REVERSE ? chunks - 1 - index : index)) * heads + id.y;
    factor[i] = kept[block[i]];
    term[i] = added[block[i] * size * width + element];
  }
  GPU_UNROLL for (int i = 0; i < AHEAD; ++i) {
    if (visited + i >= chunks) break;
    starts[block[i] * size * width + element] = state;
    state = factor[i] * state + term[i];
  }
}
*stored<SWAPPED>(last + own, size, width).from(n, p).data = state;
