#include "common/complex.h"
// The bins of a real row's spectrum. If PACKED, `row` is the FFT of n points whose parts were the row's even and
// odd samples, and `roots` holds exp(-i pi k / n). Otherwise it holds the bins themselves.
template <bool PACKED, typename Row, typename Roots>
struct Bins {
  Row row;
  Roots roots;
  int n;

  METAL_FUNC float2 at(long k, long place, long mirror) const thread {
    if (!PACKED) return load2(row + 2 * k);
    return separated(load2(row + 2 * place), load2(row + 2 * mirror), load2(roots + 2 * k)).low * 0.5f;
  }
  METAL_FUNC float2 operator[](int k) const thread { return at(k, k < n ? k : 0, k ? n - k : 0); }

  // The HELD bins from `first` on, going by STEP. One that is negative, or not below `kept`, is zero.
  template <int HELD, int STEP>
  METAL_FUNC void read(thread float* re, thread float* im, int first, int kept) const thread {
    if constexpr (HELD == 1) {
      const float2 bin = (*this)[clamp(first, 0, kept - 1)];
      re[0] = first < kept ? bin.x : 0.0f;
      im[0] = first < kept ? bin.y : 0.0f;
    } else {
      // The first bin and the last wrap round, so the CPU's vectors leave them out.
      const int top = min(kept, PACKED ? n : kept) - 1;
      const long begin = max(STEP > 0 ? 1 - first : first - top, 0), end = min(STEP > 0 ? top - first + 1 : first, HELD);
      for (int e = 0; e < HELD; ++e) re[e] = im[e] = 0.0f;
      SIMD_LOOP for (long e = begin; e < end; ++e) {
        const long k = first + STEP * e;
        const float2 bin = at(k, k, n - k);
        re[e] = bin.x, im[e] = bin.y;
      }
      for (int k = 0; k < kept && k <= (PACKED ? n : 0); k += n) {
        const int e = (k - first) * STEP;
        if (e >= 0 && e < HELD) re[e] = (*this)[k].x, im[e] = (*this)[k].y;
      }
    }
  }
};
