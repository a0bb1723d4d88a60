// One SIMD group searches its share of codes [tiles, width, TILE] for ROWS rows of x [rows, width].
// NaN codes fill the last tile; they never win.
constexpr int AT_ONCE = LANES == 1 ? 16 : TILE / LANES;
constexpr int DEEP = LANES > 1 && WIDTH && WIDTH % 4 == 0 ? 4 : 1;  // values whose loads overlap
const int width = WIDTH ? WIDTH : x_shape[1];
const int lane = thread_position_in_threadgroup.x;
const int share = threadgroup_position_in_grid.y, shares = threadgroups_per_grid.y;
const size_t first_row = size_t(threadgroup_position_in_grid.x) * ROWS;
const int last = min(ROWS, x_shape[0] - int(first_row)) - 1;
const auto rows = x + first_row * width;
const size_t tiles = codes_shape[0];
const int begin = int(tiles * share / shares) * TILE, end = int(tiles * (share + 1) / shares) * TILE;

// The CPU keeps the best so far for each place in its vectors.
constexpr int KEPT = LANES == 1 ? AT_ONCE : 1;
float best[ROWS][KEPT];
int best_code[ROWS][KEPT];
for (int r = 0; r < ROWS; ++r)
  for (int c = 0; c < KEPT; ++c) best[r][c] = INFINITY, best_code[r][c] = begin;

for (int first = begin + lane; first < end; first += AT_ONCE * LANES) {
  float sums[ROWS][AT_ONCE] = {};
  auto column = codes + size_t(first / TILE) * width * TILE + first % TILE;
  for (int base = 0; base < width; base += DEEP) {
    UNROLL for (int d = 0; d < DEEP; ++d, column += TILE) {
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const float value = float((rows + size_t(min(r, last)) * width + base)[d]);
        UNROLL for (int c = 0; c < AT_ONCE; ++c) {
          const float code = column[c * LANES];
          sums[r][c] += COSINE ? -value * code : (value - code) * (value - code);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    GPU_UNROLL SIMD_LOOP for (int c = 0; c < AT_ONCE; ++c) {
      const int place = LANES == 1 ? c : 0;
      const bool better = sums[r][c] < best[r][place];
      best[r][place] = better ? sums[r][c] : best[r][place];
      best_code[r][place] = better ? first + c * LANES : best_code[r][place];
    }
  }
}

GPU_UNROLL for (int r = 0; r < ROWS; ++r) {
  float least = best[r][0];
  for (int c = 1; c < KEPT; ++c) least = fmin(least, best[r][c]);
  least = simd_min(least);
  int winner = end;
  for (int c = 0; c < KEPT; ++c) winner = min(winner, best[r][c] == least ? best_code[r][c] : end);
  winner = simd_min(winner);
  if (lane == 0 && r <= last) {
    indices[(first_row + r) * shares + share] = winner;
    distances[(first_row + r) * shares + share] = least;
  }
}
