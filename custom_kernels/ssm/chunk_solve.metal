#include "ssm/chunk.h"
// Writes a chunk's `mixers` for each head. A thread follows what one token writes through the rest of the chunk.
// The feedback depends on itself, so that pair's tile is the solution: what each token's feedback gains from a
// unit added to an earlier one's. For MAMBA2, `gates` holds each head's a.
// Groups: (block of heads, chunk, batch).

using R = Rule<KIND, PER_CHANNEL, KEY_TILES>;
const uint3 id = threadgroup_position_in_grid;
const int length = values_shape[1], heads = values_shape[2], chunks = threadgroups_per_grid.y;
const int count = length - int(id.y) * CHUNK, scored_heads = scores_shape[1];

for (int task = thread_index_in_threadgroup; task < HEADS_PER_GROUP * CHUNK; task += THREADS) {
  const int head = id.x * HEADS_PER_GROUP + task / CHUNK, s = task % CHUNK;
  if (head >= heads) return;
  const size_t origin = (size_t(id.z) * length + id.y * CHUNK) * heads + head;
  const size_t scored = (size_t(id.z) * scored_heads + head / (heads / scored_heads)) * chunks + id.y;
  const auto mixer = mixers + ((size_t(id.z) * heads + head) * chunks + id.y) * R::MIXERS_SIZE;
  UNROLL for (int pair = 0; pair < R::PAIRS; ++pair) {
    prefetch(scores + (scored * R::PAIRS + pair) * TILE_SIZE + s * CHUNK);
  }

  float strength[CHUNK], decay[CHUNK];  // from token s to each later one
  float own_gate = 1.0f, own_strength = 0.0f, since_start = 1.0f, until_now = 1.0f, kept = 1.0f, exponent = 0.0f;
  GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
    const size_t at = origin + long(t) * heads;
    strength[t] = KIND == RWKV7 ? 1.0f : t < count ? float(strengths[at]) : 0.0f;
    float gate = KIND == DELTA && !PER_CHANNEL && t < count ? float(gates[at]) : 1.0f;
    if (KIND == MAMBA2) {
      gate = precise::exp(float(gates[head]) * strength[t]);
      exponent += float(gates[head]) * strength[t];
    }
    kept *= gate;
    if (t > s) until_now *= gate;
    decay[t] = until_now;
    if (t == s) {
      own_gate = gate;
      own_strength = strength[t];
      since_start = kept;
    }
  }
  mixer[R::SINCE_START + s] = since_start;
  mixer[R::UNTIL_END + s] = until_now * own_strength;
  mixer[R::GATES + s] = own_gate;
  mixer[R::STRENGTHS + s] = own_strength;
  if (s == 0) {
    // The same rounding at every chunk would add up in a state that decays slowly.
    if (KIND == MAMBA2) kept = precise::exp(exponent);
    const float change = exponent * (1.0f + exponent / 2 * (1.0f + exponent / 3 * (1.0f + exponent / 4)));
    mixer[R::KEPT] = kept;
    mixer[R::SMALL_CHANGE] = abs(exponent) < 1.0f / 32 ? change : 0.0f;
  }

  UNROLL for (int pair = 0; pair < R::PAIRS; ++pair) {
    const auto score = scores + (scored * R::PAIRS + pair) * TILE_SIZE;
    float mix[CHUNK];
    if (KIND != MAMBA2 && pair == R::pair(PROBE, R::FED_BACK)) {
      float fed[CHUNK];
      GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
        float sum = 0.0f, row[CHUNK];
        GPU_UNROLL for (int i = 0; i < t; i += 4) read_aligned<4>(row + i, score + t * CHUNK + i);
        GPU_UNROLL for (int i = 0; i < t; ++i) sum += row[i] * fed[i];
        const float feedback = t > s ? R::sign(PROBE) * sum : t == s ? 1.0f : 0.0f;
        fed[t] = strength[t] * feedback;
        mix[t] = decay[t] * feedback;
      }
    } else {
      GPU_UNROLL for (int t = 0; t < CHUNK; ++t) {
        const bool seen = s < R::writes_before(pair / R::WRITERS, t);
        mix[t] = seen ? score[t * CHUNK + s] * decay[t] * own_strength : 0.0f;
        if (KIND == MAMBA2 && t == s) mix[t] += float(skips[head]);
      }
    }
    GPU_UNROLL for (int t = 0; t < CHUNK; ++t) mixer[pair * TILE_SIZE + tile_offset(t, s)] = mix[t];
  }
}
