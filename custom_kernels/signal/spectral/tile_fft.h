#include "common/transpose.h"
#include "signal/spectral/small_dft.h"
// Complex FFTs of R0 * R1 * R2 points, in place, on a tile of frames in threadgroup memory.
// A real frame's even and odd samples are the real and imaginary parts of such an FFT, of half its size.

// SIDE frames lie side by side, value by value: 1 on a GPU, and all of the tile's on a CPU.
template <int R0, int R1, int R2, int SIDE>
struct TileFFT {
  enum : int {
    POINTS = R0 * R1 * R2,
    // Gaps after each row and plane keep every pass clear of bank conflicts.
    ROW = R2 | 1,
    PLANE = R1 * ROW + 16 / R0 % 16,
    FLOATS_PER_FRAME = 2 * R0 * PLANE
  };

  // Offsets into the tile, in floats. One of a frame and one of a point add up.
  static METAL_FUNC int frame(int f) { return SIDE > 1 ? f : f * FLOATS_PER_FRAME; }
  static METAL_FUNC uint place(uint plane, uint row, uint column) {
    return (plane * PLANE + row * ROW + column) * (2 * SIDE);
  }
  static METAL_FUNC uint point(uint m) { return place(m / (R1 * R2), m / R2 % R1, m % R2); }
  // The transform leaves its results in digit-reversed order.
  static METAL_FUNC uint bin(uint k) { return place(k % R0, k / R0 % R1, k / (R0 * R1)); }

  static METAL_FUNC float2 load(const threadgroup float* slot) { return float2(slot[0], slot[SIDE]); }
  static METAL_FUNC void store(threadgroup float* slot, float2 value) {
    slot[0] = value.x;
    slot[SIDE] = value.y;
  }

  // The CPU's tile from, and to, real frames [SIDE, 2 * POINTS] that lie one after another.
  static METAL_FUNC void fill(threadgroup float* tile, const threadgroup float* frames) {
    for (int m = 0; m < POINTS; m += R2) copy_transposed<SIDE, 2 * R2>(tile + point(m), SIDE, frames + 2 * m, 2 * POINTS);
  }
  static METAL_FUNC void empty(threadgroup float* frames, const threadgroup float* tile) {
    for (int m = 0; m < POINTS; m += R2) copy_transposed<2 * R2, SIDE>(frames + 2 * m, 2 * POINTS, tile + point(m), SIDE);
  }
  // Sample i of real frame f: on the CPU among those frames, and on a GPU in the tile itself.
  static METAL_FUNC int sample(int f, int i) {
    return SIDE > 1 ? f * (2 * POINTS) + i : frame(f) + int(point(uint(i) / 2) + uint(i) % 2);
  }

  // Twice the bins k and POINTS - k of a transformed real frame.
  static METAL_FUNC BinPair load_bins(const threadgroup float* points, uint k, float2 root) {
    return separated(load(points + bin(k)), load(points + bin(k ? POINTS - k : 0)), root);
  }
  // Readies the same two for `inverse`.
  static METAL_FUNC void store_bins(threadgroup float* points, uint k, BinPair bins, float2 root) {
    if (k == 0) bins.low.y = bins.high.y = 0.0f;
    const float2 even = float2(bins.low.x + bins.high.x, bins.high.y - bins.low.y);
    const float2 odd = complex_product(float2(-bins.low.y - bins.high.y, bins.high.x - bins.low.x), root);
    store(points + bin(k), even + odd);
    store(points + bin(k ? POINTS - k : 0), float2(even.x - odd.x, odd.y - even.y));
  }

  // DFTs over R points that lie SPAN apart, each followed by its column of twiddles [R, SPAN], or with
  // TRANSPOSED preceded by it. The results are conjugated and scaled if it is the LAST pass of an inverse.
  template <int R, int SPAN, bool TRANSPOSED, bool LAST = false>
  static METAL_FUNC void pass(threadgroup float* tile, uint frames, const device float2* roots,
                              const device float2* twiddles, uint worker, uint workers) {
    constexpr uint PER_FRAME = POINTS / R;
    for (uint item = worker; item < (frames + SIDE - 1) / SIDE * PER_FRAME; item += workers) {
      const uint butterfly = item % PER_FRAME, offset = butterfly % SPAN;
      threadgroup float* first =
          tile + frame(item / PER_FRAME * SIDE) + point(butterfly / SPAN * (R * SPAN) + offset);
      SIMD_LOOP
      for (int f = 0; f < SIDE; ++f) {
        threadgroup float* values = first + f;
        float2 v[R];
        UNROLL
        for (int j = 0; j < R; ++j) {
          v[j] = load(values + point(j * SPAN));
          if (TRANSPOSED && SPAN > 1 && j > 0) v[j] = complex_product(v[j], (twiddles + offset)[j * SPAN]);
        }
        small_dft<R, 2 * POINTS / R>(v, roots);
        UNROLL
        for (int j = 0; j < R; ++j) {
          if (!TRANSPOSED && SPAN > 1 && j > 0) v[j] = complex_product(v[j], (twiddles + offset)[j * SPAN]);
          store(values + point(j * SPAN), LAST ? v[j] * float2(0.5f / POINTS, -0.5f / POINTS) : v[j]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // From points to bins. `table` holds the 2 * POINTS roots of unity, then the twiddles of the first two passes.
  static METAL_FUNC void transform(threadgroup float* tile, uint frames, const device float2* table,
                                   uint worker, uint workers) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if constexpr (R0 > 1) pass<R0, R1 * R2, false>(tile, frames, table, table + 2 * POINTS, worker, workers);
    pass<R1, R2, false>(tile, frames, table, table + 3 * POINTS, worker, workers);
    pass<R2, 1, false>(tile, frames, table, table, worker, workers);
  }

  // From what `store_bins` left to real frames. The inverse FFT is the conjugate of the conjugate's FFT, whose
  // matrix is symmetric: so the passes may be transposed, and then they undo the reversal of the digits.
  static METAL_FUNC void inverse(threadgroup float* tile, uint frames, const device float2* table,
                                 uint worker, uint workers) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    pass<R2, 1, true>(tile, frames, table, table, worker, workers);
    pass<R1, R2, true, R0 == 1>(tile, frames, table, table + 3 * POINTS, worker, workers);
    if constexpr (R0 > 1) pass<R0, R1 * R2, true, true>(tile, frames, table, table + 2 * POINTS, worker, workers);
  }
};

// A tile's frames as rows of WIDTH floats in memory, which are read or written a column at a time. A GPU's
// threads go straight to memory. The CPU goes through a transposed copy, which `fetch` and `flush` move.
template <int SIDE, int WIDTH>
struct Columns {
  threadgroup float* copy;

  template <typename Pointer>
  METAL_FUNC float get(Pointer rows, uint f, uint column) const thread {
    if constexpr (SIDE > 1) return (copy + column * SIDE)[int(f)];
    else return (rows + column)[f * WIDTH];
  }
  template <typename Pointer>
  METAL_FUNC float2 get_pair(Pointer rows, uint f, uint pair) const thread {
    return float2(get(rows, f, 2 * pair), get(rows, f, 2 * pair + 1));
  }
  METAL_FUNC void put(device float* rows, uint f, uint column, float value) const thread {
    if constexpr (SIDE > 1) (copy + column * SIDE)[int(f)] = value;
    else (rows + column)[f * WIDTH] = value;
  }
  METAL_FUNC void put_pair(device float* rows, uint f, uint pair, float2 value) const thread {
    if constexpr (SIDE > 1) put(rows, f, 2 * pair, value.x), put(rows, f, 2 * pair + 1, value.y);
    else ((device float2*)rows + pair)[f * (WIDTH / 2)] = value;
  }

  template <typename Pointer>
  METAL_FUNC void fetch(Pointer rows, int frames) const thread {
    if constexpr (SIDE > 1) {
      float whole[SIDE * WIDTH];
      if (frames < SIDE) {
        for (int i = 0; i < frames * WIDTH; ++i) whole[i] = rows[i];
        for (int i = frames * WIDTH; i < SIDE * WIDTH; ++i) whole[i] = 0.0f;
      }
      copy_transposed<SIDE, WIDTH>(copy, SIDE, frames < SIDE ? &whole[0] : rows, WIDTH);
    }
  }
  METAL_FUNC void flush(device float* rows, int frames) const thread {
    if constexpr (SIDE > 1) {
      float whole[SIDE * WIDTH];
      copy_transposed<WIDTH, SIDE>(&whole[0], WIDTH, copy, SIDE);
      for (int i = 0; i < frames * WIDTH; ++i) rows[i] = whole[i];
    }
  }
};
