#include "common/pack.h"
// The gradients of token_walk.metal for one token. A SIMD group takes ROWS rows of one head's state, and writes
// their shares of the sums over rows to `shares` [5, batch, heads, blocks, key size]: the gradients of the
// query, key and gate; then for RWKV-7 those of the probe and feedback key, or else the terms of the strength's.
// Groups: (block of rows, head, batch).

using Channels = Pack<WIDTH>;
constexpr int ACROSS = WIDTH * LANES, PARTS = KEY_TILES * 16 / ACROSS;
const uint3 id = threadgroup_position_in_grid, groups = threadgroups_per_grid;
const int heads = values_shape[2], width = values_shape[3], key_heads = keys_shape[2], size = DK ? DK : keys_shape[3];
const int first = thread_index_in_simdgroup;
const size_t head = size_t(id.z) * heads + id.y, key_head = size_t(id.z) * key_heads + id.y / (heads / key_heads);
const float strength = RWKV7 ? 0.0f : float(strengths[head]);

Channels gate[PARTS], query[PARTS], key[PARTS], probe[PARTS], feedback_key[PARTS];
UNROLL for (int part = 0; part < PARTS; ++part) {
  const int channel = first + part * ACROSS, count = size - channel;
  const size_t at = key_head * size + channel;
  gate[part] = PER_CHANNEL ? read_pack<WIDTH>(gates + head * size + channel, count) : filled<WIDTH>(float(gates[head]));
  query[part] = read_pack<WIDTH>(queries + at, count);
  key[part] = read_pack<WIDTH>(keys + at, count);
  probe[part] = RWKV7 ? read_pack<WIDTH>(probes + at, count) : key[part] * gate[part];
  feedback_key[part] = RWKV7 ? read_pack<WIDTH>(feedback_keys + at, count) : -strength * key[part];
}

Channels dquery[PARTS] = {}, dkey[PARTS] = {}, dgate[PARTS] = {}, dprobe[PARTS] = {}, dfeedback_key[PARTS] = {};
for (size_t row = head * width + id.x * ROWS; row < head * width + min(int(id.x + 1) * ROWS, width); ++row) {
  const float value = float(values[row]), dy = float(doutputs[row]);
  Channels before[PARTS], dafter[PARTS], probed = {}, fed = {}, keyed = {};
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int channel = first + part * ACROSS;
    before[part] = read_pack<WIDTH>(initial + row * size + channel, size - channel);
    dafter[part] = read_pack<WIDTH>(dlast + row * size + channel, size - channel) + dy * query[part];
    probed = probed + before[part] * probe[part];
    fed = fed + dafter[part] * feedback_key[part];
    if (RWKV7) keyed = keyed + dafter[part] * key[part];
  }
  const float feedback = simd_sum(total_of(probed)) - (RWKV7 ? 0.0f : value), dfeedback = simd_sum(total_of(fed));
  const float dvalue = RWKV7 ? simd_sum(total_of(keyed)) : -dfeedback;
  if (first == 0) dvalues[row] = dvalue;
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int channel = first + part * ACROSS;
    Channels after = before[part] * gate[part] + feedback * feedback_key[part];
    if (RWKV7) after = after + value * key[part], dkey[part] = dkey[part] + value * dafter[part];
    dquery[part] = dquery[part] + dy * after;
    dgate[part] = dgate[part] + dafter[part] * before[part];
    dprobe[part] = dprobe[part] + dfeedback * before[part];
    dfeedback_key[part] = dfeedback_key[part] + feedback * dafter[part];
    write_pack(dinitial + row * size + channel, dafter[part] * gate[part] + dfeedback * probe[part], size - channel);
  }
}

const size_t apart = size_t(groups.z) * heads * groups.x * size;
UNROLL for (int part = 0; part < PARTS; ++part) {
  const int channel = first + part * ACROSS;
  const Channels found[5] = {
      dquery[part],
      RWKV7 ? dkey[part] : dprobe[part] * gate[part] + -strength * dfeedback_key[part],
      RWKV7 ? dgate[part] : dgate[part] + dprobe[part] * key[part],
      RWKV7 ? dprobe[part] : -1.0f * dfeedback_key[part] * key[part],
      dfeedback_key[part]};
  UNROLL for (int i = 0; i < 5; ++i) write_pack(shares + i * apart + (head * groups.x + id.x) * size + channel, found[i], size - channel);
}
