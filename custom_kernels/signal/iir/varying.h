#include "signal/iir/section.h"
// A section whose coefficients hold for a frame. A frame is cut into segments, all of one length but the last.

// An entry of the table, for one section in one frame: its Section, then these. In SciPy's terms its state is (z1, shear z1 + z2).
constant constexpr int SHEAR = 8, OVER_A0 = 9;
constant constexpr int ACROSS_SEGMENT = 12, ACROSS_LAST = 16;  // the state matrix across one, row by row
constant constexpr int TABLE_COLUMNS = 20;

// An unstable filter's powers overflow, and infinity would turn silence into NaN.
METAL_FUNC float bounded(float x) {
  return fmin(fmax(x, -3e38f), 3e38f);
}

// A state arrives in the terms of the segment before, whose entry lies `pitch` earlier if it is another frame's.
template <typename Pointer>
METAL_FUNC float shear_on_entry(Pointer entry, int pitch, int place_in_row, int place_in_frame) {
  return place_in_frame ? 0.0f : entry[SHEAR] - (place_in_row ? entry[SHEAR - pitch] : 0.0f);
}
