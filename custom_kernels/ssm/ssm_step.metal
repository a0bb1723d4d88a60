#include "ssm/ssm_step.h"
// One Mamba-2 decode step: s' = exp(a dt) s + dt b[n] x[p], and y[p] = sum over n of c[n] s'[n, p].
// A threadgroup takes TILE values of p for one head, and reads and writes their state once.
//
// MLX_LM selects mlx-lm's conventions: the state is [P, N], the rates are as ssm_step.h says, and y
// gains d x. Otherwise `a` stands in for d, dt_bias and limits.
const int heads = state_shape[state_ndim - 3];
const int n_size = N ? N : state_shape[state_ndim - (MLX_LM ? 1 : 2)];
const int p_size = P ? P : state_shape[state_ndim - (MLX_LM ? 2 : 1)];
const int heads_per_group = GROUPED ? heads / b_shape[b_ndim - 2] : heads;

const uint tiles = (p_size + TILE - 1) / TILE;
const uint head = threadgroup_position_in_grid.x / tiles;  // counts through the batch too
const int first = threadgroup_position_in_grid.x % tiles * TILE;
const int h = head % heads;

const Rates rates = rates_of<MLX_LM>(a[h], dt[head], dt_bias[h], limits[0], limits[MLX_LM]);
const float step = rates.step, decay = precise::exp(rates.rate * step);

const auto b_row = b + size_t(head / heads_per_group) * n_size;
const auto c_row = c + size_t(head / heads_per_group) * n_size;
const auto x_row = x + size_t(head) * p_size;
const auto y_row = y + size_t(head) * p_size;
const auto before = state + size_t(head) * n_size * p_size;
const auto after = state_out + size_t(head) * n_size * p_size;

if constexpr (MLX_LM) {
  // A SIMD group runs along n, for a few rows p at once so that their loads overlap.
  constexpr int ROWS = TILE * LANES / THREADS;
  const int row = first + simdgroup_index_in_threadgroup * ROWS;
  float sums[ROWS];
  GPU_UNROLL for (int i = 0; i < ROWS; ++i) {
    const int p = min(row + i, p_size - 1);
    const float drive = step * float(x_row[p]);
    float sum = 0.0f;
    SIMD_SUM_LOOP(sum) for (int offset = 0; offset < n_size; offset += LANES) {
      const int n = offset + thread_index_in_simdgroup;
      if (LANES > 1 && n >= n_size) continue;
      const float s = decay * before[size_t(p) * n_size + n] + drive * float(b_row[n]);
      if (LANES == 1 || row + i < p_size) after[size_t(p) * n_size + n] = s;
      sum += s * float(c_row[n]);
    }
    sums[i] = sum;
  }
  GPU_UNROLL for (int i = 0; i < ROWS; ++i) {
    const int p = row + i;
    const float total = simd_sum(sums[i]);
    if (thread_index_in_simdgroup == 0 && p < p_size) y_row[p] = T(total + float(d[h]) * float(x_row[p]));
  }
} else {
  // ACROSS threads run along p. The others take every DOWN-th n, and their sums meet in `partial`.
  constexpr int ACROSS = THREADS < TILE ? THREADS : TILE, DOWN = THREADS / ACROSS, EACH = TILE / ACROSS;
  threadgroup float partial[DOWN][TILE];
  const int column = thread_index_in_threadgroup % ACROSS * EACH, layer = thread_index_in_threadgroup / ACROSS;
  const int p = first + column, count = min(EACH, p_size - p);
  float drive[EACH], sums[EACH];
  for (int i = 0; i < count; ++i) {
    drive[i] = step * float(x_row[p + i]);
    sums[i] = 0.0f;
  }
  if (count > 0) {
    constexpr int DEEP = THREADS == 1 ? 1 : 8;  // loads in flight
    for (int base = layer; base < n_size; base += DOWN * DEEP) {
      GPU_UNROLL for (int j = 0; j < DEEP; ++j) {
        const int n = base + j * DOWN;
        if (N % (DOWN * DEEP) != 0 || N == 0) {
          if (n >= n_size) break;
        }
        const float bn = b_row[n], cn = c_row[n];
        const size_t at = size_t(n) * p_size + p;
        SIMD_LOOP for (int i = 0; i < (EACH == 1 ? 1 : count); ++i) {
          const float s = decay * before[at + i] + bn * drive[i];
          after[at + i] = s;
          sums[i] += cn * s;
        }
      }
    }
  }
  for (int i = 0; i < count; ++i) partial[layer][column + i] = sums[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int i = 0; layer == 0 && i < count; ++i) {
    for (int other = 1; other < DOWN; ++other) sums[i] += partial[other][column + i];
    y_row[p + i] = T(sums[i]);
  }
}
