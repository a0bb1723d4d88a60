#include "signal/iir/varying.h"
// A state of two on its way through maps, each of which is a matrix row by row and then what it adds.

struct Carried {
  float2 upper, lower, state;  // the product of the matrices so far, and the state

  Carried(float2 start) thread : upper(1.0f, 0.0f), lower(0.0f, 1.0f), state(start) {}

  // With PRODUCT it keeps the product. Otherwise `states` gets the state before each map.
  template <bool PRODUCT, int BATCH, typename Maps, typename States>
  METAL_FUNC void pass(Maps maps, int count, States states) thread {
    for (long base = 0; base < count; base += BATCH) {
      float2 loaded[BATCH][3];
      UNROLL for (int i = 0; i < BATCH; ++i)
        UNROLL for (int k = 0; k < 3; ++k) loaded[i][k] = load2(maps + min(base + i, long(count - 1)) * 6 + 2 * k);
      UNROLL for (int i = 0; i < BATCH; ++i) {
        if (base + i >= count) break;
        const float2 top = loaded[i][0], bottom = loaded[i][1], added = loaded[i][2];
        if (PRODUCT) {
          const float2 above = top.x * upper + top.y * lower, below = bottom.x * upper + bottom.y * lower;
          upper = float2(bounded(above.x), bounded(above.y));
          lower = float2(bounded(below.x), bounded(below.y));
        } else {
          states[base + i] = state;
        }
        state = float2(top.x * state.x + (top.y * state.y + added.x), bottom.x * state.x + (bottom.y * state.y + added.y));
      }
    }
  }

  // Writes the one map that does what those passed do, if the state started at zero.
  template <typename Maps>
  METAL_FUNC void summarise(Maps map) const thread {
    map[0] = upper, map[1] = lower, map[2] = state;
  }
};
