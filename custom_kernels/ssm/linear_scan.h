// Steps h -> a * h + b, and how they compose. A COMPLEX pack holds real and imaginary parts in turn.

template <bool COMPLEX, int WIDTH>
METAL_FUNC Pack<WIDTH> times(Pack<WIDTH> x, Pack<WIDTH> y) {
  if (!COMPLEX) return x * y;
  Pack<WIDTH> result;
  UNROLL for (int i = 0; i + 1 < WIDTH; i += 2) {
    result.part[i] = x.part[i] * y.part[i] - x.part[i + 1] * y.part[i + 1];
    result.part[i + 1] = x.part[i] * y.part[i + 1] + x.part[i + 1] * y.part[i];
  }
  return result;
}

template <bool COMPLEX, int WIDTH>
METAL_FUNC Pack<WIDTH> conjugate(Pack<WIDTH> x) {
  PACK_OF(COMPLEX && i % 2 ? -x.part[i] : x.part[i]);
}

// A product of many factors above 1 may overflow while the state that it multiplies is still zero.
template <int WIDTH>
METAL_FUNC Pack<WIDTH> bounded(Pack<WIDTH> x) {
  PACK_OF(fabs(x.part[i]) > 3.0e38f ? copysign(3.0e38f, x.part[i]) : x.part[i]);
}

template <int WIDTH>
METAL_FUNC Pack<WIDTH> from_lane_below(Pack<WIDTH> x, int distance) {
  PACK_OF(simd_shuffle_up(x.part[i], distance));
}

template <bool COMPLEX, int WIDTH>
struct Affine {
  Pack<WIDTH> a, b;

  static Affine identity() {
    Affine result = {};
    GPU_UNROLL for (int i = 0; i < WIDTH; i += COMPLEX ? 2 : 1) result.a.part[i] = 1.0f;
    return result;
  }

  Pack<WIDTH> apply(Pack<WIDTH> h) const thread {
    return times<COMPLEX>(a, h) + b;
  }

  Affine after(Affine earlier) const thread {
    return {bounded(times<COMPLEX>(a, earlier.a)), apply(earlier.b)};
  }

  Affine below(int distance) const thread {
    return {from_lane_below(a, distance), from_lane_below(b, distance)};
  }
};

// Given each thread's step, returns the composition of those before it in its column, and sets `all`
// to that of the whole column. Threads lie ACROSS to a row. The whole group calls this together.
template <int THREADS, int LANES, int ACROSS, bool COMPLEX, int WIDTH>
Affine<COMPLEX, WIDTH> compose_earlier(
    Affine<COMPLEX, WIDTH> own, thread Affine<COMPLEX, WIDTH>& all, threadgroup float* shared, uint worker) {
  using Step = Affine<COMPLEX, WIDTH>;
  const int lane = worker % LANES, simd_group = worker / LANES;
  GPU_UNROLL for (int distance = ACROSS; distance < LANES; distance *= 2) {
    const Step earlier = own.below(distance);
    if (lane >= distance) own = own.after(earlier);
  }
  threadgroup float* column = shared + worker % ACROSS;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (lane >= LANES - ACROSS) {
    GPU_UNROLL for (int i = 0; i < WIDTH; ++i) {
      column[(2 * simd_group * WIDTH + i) * ACROSS] = own.a.part[i];
      column[((2 * simd_group + 1) * WIDTH + i) * ACROSS] = own.b.part[i];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  Step before = all = Step::identity();
  GPU_UNROLL for (int g = 0; g < THREADS / LANES; ++g) {
    if (g == simd_group) before = all;
    const Step next = {
        read_pack<WIDTH>(column + 2 * g * WIDTH * ACROSS, WIDTH, ACROSS),
        read_pack<WIDTH>(column + (2 * g + 1) * WIDTH * ACROSS, WIDTH, ACROSS)};
    all = next.after(all);
  }
  if (ACROSS < LANES) {
    const Step earlier = own.below(ACROSS);
    if (lane >= ACROSS) before = earlier.after(before);
  }
  return before;
}
