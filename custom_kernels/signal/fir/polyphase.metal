// A polyphase filter as a banded matrix product.
//
// The taps' pattern repeats after a block of outputs, and a line is one block of one row. A threadgroup
// is one SIMD group. It takes one strip of STRIP adjacent outputs in HELD lines per lane: the strip
// reads a window of each line, which `bank[strip]` [width, STRIP] weights in the same way for all of them.
// The windows are staged COLUMNS samples at a time, which is at least STRIP.
constexpr int LINES = HELD * LANES;

const int lane = thread_index_in_simdgroup;
const int length = x_shape[1], strips = bank_shape[0], width = bank_shape[1];
const int size = plan[0], block_size = plan[1], hop = plan[2], taps_per_output = plan[3];
const uint blocks = (size - 1) / block_size + 1;
const int strip = threadgroup_position_in_grid.x % strips;
const uint first_line = threadgroup_position_in_grid.x / strips * LINES;
const auto weights = bank + size_t(strip) * width * STRIP;
const auto strip_firsts = firsts + strip * STRIP;  // the first sample of block 0 that each output reads

threadgroup float stage[LINES][COLUMNS + 1];
threadgroup float4 staged_taps[COLUMNS * STRIP / 4];
threadgroup long window_at[LINES], result_at[LINES];
threadgroup int2 inside[LINES];  // the part of the window that lies in the row
threadgroup int results[LINES];

for (int i = lane; i < LINES; i += LANES) {
  const long row = (first_line + i) / blocks, block = (first_line + i) % blocks;
  const long position = block * hop + strip_firsts[0], output = block * block_size + strip * STRIP;
  const bool real = row < x_shape[0];
  window_at[i] = row * length + position;
  inside[i] = int2(int(clamp(-position, long(0), long(width))),
                   real ? int(clamp(length - position, long(0), long(width))) : 0);
  result_at[i] = row * size + output;
  results[i] = real ? int(clamp(size - output, long(0), long(min(STRIP, block_size - strip * STRIP)))) : 0;
}

float sums[HELD][STRIP];
UNROLL for (int k = 0; k < HELD; ++k)
  UNROLL for (int p = 0; p < STRIP; ++p) sums[k][p] = 0.0f;

// One lane gains nothing from staging, so away from the ends of a row it reads the samples in place.
bool in_place = LANES == 1;
for (int k = 0; in_place && k < HELD; ++k) in_place = inside[k].x == 0 && inside[k].y == width;
if (in_place) {
  for (long w = 0; w < width; ++w)
    UNROLL for (int k = 0; k < HELD; ++k)
      UNROLL for (int p = 0; p < STRIP; ++p) sums[k][p] += (weights + w * STRIP)[p] * (x + window_at[k])[w];
}

for (int base = 0; !in_place && base < width; base += COLUMNS) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int columns = min(COLUMNS, width - base);  // a multiple of 4
  GPU_UNROLL for (int i = lane; i < lane + COLUMNS * STRIP / 4; i += LANES)
    if (i < columns * STRIP / 4) staged_taps[i] = load4(weights + size_t(base) * STRIP + 4 * i);
  // Loading a batch before storing any of it keeps the loads in flight together.
  constexpr int BATCH = LANES == 1 ? 1 : 16, EACH = LANES == 1 ? COLUMNS : 1, ABREAST = LANES * EACH / COLUMNS;
  const int place = lane % COLUMNS;
  for (int line = lane / COLUMNS; line < LINES; line += BATCH * ABREAST) {
    float loaded[BATCH][EACH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int2 range = inside[line + i * ABREAST];
      const auto samples = x + (window_at[line + i * ABREAST] + base + place);
      SIMD_LOOP for (int j = 0; j < EACH; ++j) {
        const int w = base + place + j;
        loaded[i][j] = w >= range.x && w < range.y ? samples[j] : 0.0f;
      }
    }
    UNROLL for (int i = 0; i < BATCH; ++i)
      for (int j = 0; j < EACH; ++j) stage[line + i * ABREAST][place + j] = loaded[i][j];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int column = 0; column < columns; column += 4)
    GPU_UNROLL for (int w = column; w < column + 4; ++w)
      UNROLL for (int k = 0; k < HELD; ++k)
        UNROLL for (int p = 0; p < STRIP; ++p)
          sums[k][p] += staged_taps[(w * STRIP + p) / 4][p % 4] * stage[k * LANES + lane][w];
}

threadgroup_barrier(mem_flags::mem_threadgroup);
UNROLL for (int k = 0; k < HELD; ++k)
  UNROLL for (int p = 0; p < STRIP; ++p) stage[k * LANES + lane][p] = sums[k][p];
threadgroup_barrier(mem_flags::mem_threadgroup);

constexpr int ACROSS = LANES < STRIP ? LANES : STRIP;
for (int line = lane / ACROSS; line < LINES; line += LANES / ACROSS) {
  for (int p = lane % ACROSS; p < results[line]; p += ACROSS) {
    float sum = stage[line][p];
    if (isnan(sum)) {
      // The zeros around the band may have met a NaN or infinity that this output does not depend on.
      const int first = strip_firsts[p] - strip_firsts[0], end = min(first + taps_per_output, inside[line].y);
      sum = 0.0f;
      for (int w = max(first, inside[line].x); w < end && !isnan(sum); ++w)
        sum += weights[size_t(w) * STRIP + p] * x[window_at[line] + w];
    }
    y[result_at[line] + p] = sum;
  }
}
