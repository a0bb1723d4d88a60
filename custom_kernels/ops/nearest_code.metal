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

float best[ROWS];
int best_code[ROWS];
for (int r = 0; r < ROWS; ++r) {
  best[r] = INFINITY;
  best_code[r] = begin;
}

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
  for (int r = 0; r < ROWS; ++r) {
    for (int c = 0; c < AT_ONCE; ++c) {
      if (sums[r][c] < best[r]) {
        best[r] = sums[r][c];
        best_code[r] = first + c * LANES;
      }
    }
  }
}

for (int r = 0; r < ROWS; ++r) {
  const float least = simd_min(best[r]);
  const int winner = simd_min(best[r] == least ? best_code[r] : end);
  if (lane == 0 && r <= last) {
    indices[(first_row + r) * shares + share] = winner;
    distances[(first_row + r) * shares + share] = least;
  }
}
