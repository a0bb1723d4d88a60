#include "common/pack.h"
// The delta rule or RWKV-7 (see chunk.h) token by token, for decoding. A SIMD group takes ROWS rows of one head's
// state, and reads and writes them once. Groups: (block of rows, head, batch).

using Channels = Pack<WIDTH>;
constexpr int ACROSS = WIDTH * LANES, PARTS = KEY_TILES * 16 / ACROSS;
const uint3 id = threadgroup_position_in_grid;
const int length = values_shape[1], heads = values_shape[2], width = values_shape[3];
const int key_heads = keys_shape[2], size = DK ? DK : keys_shape[3];
const int first_row = (id.x * (THREADS / LANES) + simdgroup_index_in_threadgroup) * ROWS;
const int first = thread_index_in_simdgroup;
if (first_row >= width) return;
const size_t own_state = ((size_t(id.z) * heads + id.y) * width + first_row) * size + first;

Channels state[ROWS][PARTS];
GPU_UNROLL for (int i = 0; i < ROWS; ++i) {
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int count = first_row + i < width ? size - first - part * ACROSS : 0;
    state[i][part] = read_pack<WIDTH>(initial + own_state + (i * size + part * ACROSS), count);
  }
}

for (int t = 0; t < length; ++t) {
  const size_t token = size_t(id.z) * length + t, head = token * heads + id.y;
  const size_t key_head = token * key_heads + id.y / (heads / key_heads);
  Channels gate[PARTS], query[PARTS], key[PARTS], probe[PARTS], feedback_key[PARTS];
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int channel = first + part * ACROSS, count = size - channel;
    const size_t at = key_head * size + channel;
    gate[part] = PER_CHANNEL ? read_pack<WIDTH>(gates + head * size + channel, count)
                             : filled<WIDTH>(float(gates[head]));
    query[part] = read_pack<WIDTH>(queries + at, count);
    key[part] = read_pack<WIDTH>(keys + at, count);
    probe[part] = RWKV7 ? read_pack<WIDTH>(probes + at, count) : key[part] * gate[part];
    feedback_key[part] = RWKV7 ? read_pack<WIDTH>(feedback_keys + at, count) : -float(strengths[head]) * key[part];
  }
  GPU_UNROLL for (int i = 0; i < ROWS; ++i) {
    const bool inside = first_row + i < width;
    const float value = inside ? float(values[head * width + first_row + i]) : 0.0f;
    Channels probed = {}, found = {};
    UNROLL for (int part = 0; part < PARTS; ++part) probed = probed + state[i][part] * probe[part];
    const float feedback = simd_sum(total_of(probed)) - (RWKV7 ? 0.0f : value);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      state[i][part] = state[i][part] * gate[part] + feedback * feedback_key[part];
      if (RWKV7) state[i][part] = state[i][part] + value * key[part];
      found = found + state[i][part] * query[part];
    }
    const float output = simd_sum(total_of(found));
    if (inside && first == 0) outputs[head * width + first_row + i] = Output(output);
  }
}

GPU_UNROLL for (int i = 0; i < ROWS; ++i) {
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int count = first_row + i < width ? size - first - part * ACROSS : 0;
    write_pack(last + own_state + (i * size + part * ACROSS), state[i][part], count);
  }
}
