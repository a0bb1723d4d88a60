#include "signal/iir/section.h"
// A section whose coefficients hold for a frame. A frame is cut into segments, all of one length but the last.

// A frame's row of the table: its Section, then these. In SciPy's terms its state is (z1, shear z1 + z2).
constant constexpr int SHEAR = 8, OVER_A0 = 9;
constant constexpr int ACROSS_SEGMENT = 12, ACROSS_LAST = 16;  // the state matrix across one, row by row
constant constexpr int TABLE_COLUMNS = 20;

// An unstable filter's powers overflow, and infinity would turn silence into NaN.
METAL_FUNC float bounded(float x) {
  return fmin(fmax(x, -3e38f), 3e38f);
}
