#include "common/double_float.h"
#include "signal/iir/varying.h"
// Each frame's row of the table, from its six coefficients in `sos`, plus those in `residue` if PRECISE.
// The differences that place a narrow filter's poles cancel, and powers magnify what is lost, so all of it is
// done in double floats. BACKWARDS reverses the order of the frames, and ADJOINT transposes each section.
const long frames = long(sos_shape[0]) * sos_shape[1];
const long first = long(threadgroup_position_in_grid.x) * TILE, end = min(first + TILE, frames);

for (long frame = first + thread_position_in_threadgroup.x; frame < end; frame += THREADS) {
  const long from = 6 * (BACKWARDS ? frames - 1 - frame : frame);
  DoubleFloat given[6];
  UNROLL for (int k = 0; k < 6; ++k) given[k] = {sos[from + k], PRECISE ? residue[from + k] : 0.0f};
  const DoubleFloat over_a0 = reciprocal(given[3]);
  const DoubleFloat b0 = given[0] * over_a0, b1 = given[1] * over_a0, b2 = given[2] * over_a0;
  const DoubleFloat a1 = given[4] * over_a0, a2 = given[5] * over_a0;

  // The shear is the poles' mean, or the larger of two real ones.
  const DoubleFloat mean = a1 * exactly(-0.5f);
  const float spread = sqrt(fmax((mean * mean - a2).high, 0.0f));
  const DoubleFloat m2 = exactly(mean.high + (mean.high < 0.0f ? -spread : spread));
  const DoubleFloat m1 = -a1 - m2, d = m1 * m2 - a2;
  const DoubleFloat into1 = b1 - a1 * b0, into2 = m2 * into1 + (b2 - a2 * b0);

  device float* row = table + frame * TABLE_COLUMNS;
  store4(row, ADJOINT ? float4(m2.high, m1.high, d.high, 0.0f) : float4(m1.high, m2.high, d.high, into1.high));
  store4(row + 4, ADJOINT ? float4(1.0f, into2.high, into1.high, b0.high) : float4(into2.high, 1.0f, 0.0f, b0.high));
  store4(row + SHEAR, float4(ADJOINT ? -m2.high : m2.high, over_a0.high, 0.0f, 0.0f));

  // Every power of the state matrix is [[s + gap q, q], [d q, s]].
  const DoubleFloat gap = m1 - m2;
  float4 across = float4(0.0f);
  for (int last = 0; last < 2; ++last) {
    const uint exponent = lengths[last];
    if (!last || exponent != lengths[0]) {
      DoubleFloat s = m2, q = exactly(1.0f);
      for (int bit = 30 - int(clz(exponent)); bit >= 0; --bit) {
        const DoubleFloat squared = s * s + d * q * q;
        q = q * (s + s + gap * q);
        s = squared;
        if (exponent >> bit & 1) {
          const DoubleFloat next = s * m2 + d * q;
          q = s + m1 * q;
          s = next;
        }
      }
      const float p1 = bounded((s + gap * q).high), p2 = bounded(s.high);
      across = float4(ADJOINT ? p2 : p1, bounded(q.high), bounded((d * q).high), ADJOINT ? p1 : p2);
    }
    store4(row + (last ? ACROSS_LAST : ACROSS_SEGMENT), across);
  }
}
