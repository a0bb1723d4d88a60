#include "common/double_float.h"
#include "signal/iir/varying.h"
// Each entry of the table, from its coefficients in sos [rows, frames, sections, 6], plus those in `residue` if PRECISE.
// The differences that place a narrow filter's poles cancel, and powers magnify what is lost, so all of it is
// done in double floats. BACKWARDS reverses the order of the entries, and ADJOINT transposes each section.
// A thread takes HELD entries, which the CPU keeps side by side in its vectors.
const long entries = long(sos_shape[0]) * sos_shape[1] * sos_shape[2];
const long first = (long(threadgroup_position_in_grid.x) * THREADS + thread_position_in_threadgroup.x) * HELD;
if (first >= entries) return;

float high[6][HELD], low[6][HELD], columns[TABLE_COLUMNS][HELD];
OUTER_LOOP for (int k = 0; k < HELD; ++k) {
  const long entry = min(first + k, entries - 1), from = 6 * (BACKWARDS ? entries - 1 - entry : entry);
  UNROLL for (int i = 0; i < 6; ++i) high[i][k] = sos[from + i], low[i][k] = PRECISE ? residue[from + i] : 0.0f;
}

DoubleFloats<HELD> m1s, m2s, ds;
SIMD_LOOP for (int k = 0; k < HELD; ++k) {
  const DoubleFloat over_a0 = reciprocal({high[3][k], low[3][k]});
  DoubleFloat monic[6];
  UNROLL for (int i = 0; i < 6; ++i) monic[i] = DoubleFloat{high[i][k], low[i][k]} * over_a0;
  const DoubleFloat b0 = monic[0], b1 = monic[1], b2 = monic[2], a1 = monic[4], a2 = monic[5];

  // The shear is the poles' mean, or the larger of two real ones.
  const DoubleFloat mean = a1 * exactly(-0.5f);
  const float spread = sqrt(fmax((mean * mean - a2).high, 0.0f));
  const DoubleFloat m2 = exactly(mean.high + (mean.high < 0.0f ? -spread : spread));
  const DoubleFloat m1 = -a1 - m2, d = m1 * m2 - a2;
  const DoubleFloat into1 = b1 - a1 * b0, into2 = m2 * into1 + (b2 - a2 * b0);
  m1s.set(k, m1), m2s.set(k, m2), ds.set(k, d);

  const float plain[12] = {m1.high, m2.high, d.high, into1.high, into2.high, 1.0f, 0.0f, b0.high, m2.high, over_a0.high};
  const float adjoint[12] = {m2.high, m1.high, d.high, 0.0f, 1.0f, into2.high, into1.high, b0.high, -m2.high, over_a0.high};
  UNROLL for (int i = 0; i < 12; ++i) columns[i][k] = ADJOINT ? adjoint[i] : plain[i];
}

// Every power of the state matrix is [[s + (m1 - m2) q, q], [d q, s]].
DoubleFloats<HELD> ss, qs;
UNROLL for (int last = 0; last < 2; ++last) {
  const uint exponent = lengths[last];
  if (!last || exponent != lengths[0]) {
    for (int k = 0; k < HELD; ++k) ss.set(k, m2s[k]), qs.set(k, exactly(1.0f));
    for (int bit = 30 - int(clz(exponent)); bit >= 0; --bit) {
      SIMD_LOOP for (int k = 0; k < HELD; ++k) {
        const DoubleFloat s = ss[k], q = qs[k];
        ss.set(k, s * s + ds[k] * q * q);
        qs.set(k, q * (s + s + (m1s[k] - m2s[k]) * q));
      }
      if (!(exponent >> bit & 1)) continue;
      SIMD_LOOP for (int k = 0; k < HELD; ++k) {
        const DoubleFloat s = ss[k], q = qs[k];
        ss.set(k, s * m2s[k] + ds[k] * q);
        qs.set(k, s + m1s[k] * q);
      }
    }
  }
  const int at = last ? ACROSS_LAST : ACROSS_SEGMENT;
  SIMD_LOOP for (int k = 0; k < HELD; ++k) {
    const DoubleFloat s = ss[k], q = qs[k];
    columns[at + (ADJOINT ? 3 : 0)][k] = bounded((s + (m1s[k] - m2s[k]) * q).high);
    columns[at + 1][k] = bounded(q.high);
    columns[at + 2][k] = bounded((ds[k] * q).high);
    columns[at + (ADJOINT ? 0 : 3)][k] = bounded(s.high);
  }
}

for (int k = 0; k < HELD && first + k < entries; ++k) {
  UNROLL for (int i = 0; i < TABLE_COLUMNS; i += 4)
    store4(table + (first + k) * TABLE_COLUMNS + i, float4(columns[i][k], columns[i + 1][k], columns[i + 2][k], columns[i + 3][k]));
}
