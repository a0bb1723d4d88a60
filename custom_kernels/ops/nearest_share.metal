// One SIMD group picks the best of a row's shares in indices and distances [rows, shares]: on a tie, the first.
const int shares = indices_shape[1];
const size_t row = threadgroup_position_in_grid.x;

float best = INFINITY;
int best_share = 0;
for (int share = thread_index_in_simdgroup; share < shares; share += LANES) {
  if (distances[row * shares + share] < best) best = distances[row * shares + share], best_share = share;
}
const float least = simd_min(best);
const int winner = simd_min(best == least ? best_share : shares);
if (thread_index_in_simdgroup == 0) out[row] = indices[row * shares + winner];
