#include "ssm/ssm_step.h"
// The gradients of ssm_step.metal. A threadgroup takes one head, and passes over its state twice: to sum
// over n and to sum over p. It writes that head's share of db and dc to `dmixers` [2, heads, N], and of
// the gradients of dt, a and d to `drates` [3, heads], where heads count through the batch too.
const int heads = state_shape[state_ndim - 3];
const int n_size = N ? N : state_shape[state_ndim - (MLX_LM ? 1 : 2)];
const int p_size = P ? P : state_shape[state_ndim - (MLX_LM ? 2 : 1)];
const int heads_per_group = GROUPED ? heads / b_shape[b_ndim - 2] : heads;
const size_t head = threadgroup_position_in_grid.x, all_heads = threadgroups_per_grid.x;
const int h = head % heads, worker = thread_index_in_threadgroup;

const Rates rates = rates_of<MLX_LM>(a[h], dt[head], dt_bias[h], limits[0], limits[MLX_LM]);
const float decay = precise::exp(rates.rate * rates.step);
const auto b_row = b + head / heads_per_group * n_size;
const auto c_row = c + head / heads_per_group * n_size;
const auto x_row = x + head * p_size;
const auto dy_row = dy + head * p_size;
const size_t origin = head * n_size * p_size, n_step = MLX_LM ? 1 : p_size, p_step = MLX_LM ? n_size : 1;

// A whole SIMD group shares a sum whose terms are neighbours in memory. Otherwise each thread has its own.
constexpr int OVER_N = MLX_LM ? LANES : 1, OVER_P = MLX_LM ? 1 : LANES;
float ddecay = 0.0f, dstep = 0.0f, dskip = 0.0f;
for (int p = worker / OVER_N; p < p_size; p += THREADS / OVER_N) {
  const float cotangent = dy_row[p], input = x_row[p];
  float ddrive = 0.0f;
  SIMD_SUM_LOOP(ddrive) for (int n = worker % OVER_N; n < n_size; n += OVER_N) {
    ddrive += (dlast[origin + n * n_step + p * p_step] + float(c_row[n]) * cotangent) * float(b_row[n]);
  }
  if (OVER_N > 1) ddrive = simd_sum(ddrive);
  if (worker % OVER_N == 0) {
    dx[head * p_size + p] = T(rates.step * ddrive + (MLX_LM ? float(d[h]) * cotangent : 0.0f));
    dstep += input * ddrive, dskip += input * cotangent;
  }
}
for (int n = worker / OVER_P; n < n_size; n += THREADS / OVER_P) {
  const float key = rates.step * float(b_row[n]), query = c_row[n];
  float db = 0.0f, dc = 0.0f;
  SIMD_SUM_LOOP(db, dc, ddecay) for (int p = worker % OVER_P; p < p_size; p += OVER_P) {
    const size_t at = origin + n * n_step + p * p_step;
    const float cotangent = dy_row[p], input = x_row[p], before = state[at], reaching = dlast[at] + query * cotangent;
    dstate[at] = decay * reaching;
    db += reaching * input, dc += (decay * before + key * input) * cotangent, ddecay += reaching * before;
  }
  if (OVER_P > 1) db = simd_sum(db), dc = simd_sum(dc);
  if (worker % OVER_P == 0) {
    dmixers[head * n_size + n] = rates.step * db;
    dmixers[(all_heads + head) * n_size + n] = dc;
  }
}

threadgroup float3 parts[THREADS / LANES];
const float3 part = float3(simd_sum(ddecay), simd_sum(dstep), simd_sum(dskip));
if (worker % LANES == 0) parts[worker / LANES] = part;
threadgroup_barrier(mem_flags::mem_threadgroup);
if (worker == 0) {
  float3 total = parts[0];
  for (int i = 1; i < THREADS / LANES; ++i) total = total + float3(parts[i]);
  drates[head] = (total.y + rates.rate * decay * total.x) * rates.slope;
  drates[all_heads + head] = rates.step * decay * total.x * (MLX_LM ? rates.rate : 1.0f);
  drates[2 * all_heads + head] = total.z;
}
