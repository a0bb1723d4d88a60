// MSL's 8 x 8 matrices, which the lanes of a SIMD group hold and multiply together.
#pragma once

namespace msl::detail {

constexpr int ELEMENTS_PER_LANE = 64 / MSL_LANES;

struct Cell {
  uint row, column;
};

// Where a lane's element `i` lies. The specification leaves this open, but MLX's own kernels rely on the
// layout of Apple's GPUs: lane bits 1, 2 and 4 give the row, and bits 0 and 3 a pair of columns.
MSL_INLINE constexpr Cell cell(uint lane, uint i) {
  if (MSL_LANES == 1) return {i / 8, i % 8};
  return {(lane >> 1 & 3) | (lane >> 2 & 4), (lane << 1 & 2) | (lane >> 1 & 4) | i};
}

MSL_INLINE constexpr uint lane_holding(uint row, uint column) {
  return (row << 1 & 6) | (row << 2 & 16) | (column >> 1 & 1) | (column << 1 & 8);
}

// What `thread_elements()` refers to. In Metal that is no two-element vector either, but may be cast to one.
template <class T>
struct alignas(alignof(Vector<T, 2>)) LaneElements {
  T elements[ELEMENTS_PER_LANE];

  MSL_INLINE constexpr auto& operator[](int i) { return elements[i]; }
  MSL_INLINE constexpr T operator[](int i) const { return elements[i]; }
};

// Waits for the whole SIMD group, and offers it `value`.
template <class T>
MSL_INLINE Lanes<T> all_lanes(T value, int line) {
  const Lanes<T> lanes(value, line);
  require(lanes.active == ~0u, "a simdgroup_matrix function that only some lanes of the SIMD group reach", line);
  return lanes;
}

// Calls visit(i, offset) with the place in memory of each element that this lane holds.
template <class Visit>
MSL_INLINE void for_each_element(ulong row_stride, ulong2 origin, bool transposed, int line, Visit visit) {
  const uint lane = all_lanes(0, line).lane;
  MSL_UNROLL for (int i = 0; i < ELEMENTS_PER_LANE; ++i) {
    const Cell at = cell(lane, i);
    visit(i, (origin.y + (transposed ? at.column : at.row)) * row_stride + origin.x + (transposed ? at.row : at.column));
  }
  all_lanes(0, line);
}

// a * b + c, summed in float.
template <class D, class A, class B, class C>
MSL_INLINE LaneElements<D> multiply_add(LaneElements<A> a, LaneElements<B> b, LaneElements<C> c, int line) {
  float sums[ELEMENTS_PER_LANE];
  MSL_UNROLL for (int i = 0; i < ELEMENTS_PER_LANE; ++i) sums[i] = float(c[i]);
  if constexpr (MSL_LANES == 1) {
    for (int row = 0; row < 64; row += 8)
      for (int k = 0; k < 8; ++k)
        for (int column = 0; column < 8; ++column) sums[row + column] += float(a[row + k]) * float(b[8 * k + column]);
  } else {
    const auto left = all_lanes(a, line);
    const Lanes<LaneElements<B>> right(b, line);
    const Cell at = cell(left.lane, 0);
    MSL_UNROLL for (uint pair = 0; pair < 8; pair += 2) {
      const LaneElements<A> factors = left[lane_holding(at.row, pair)];
      MSL_UNROLL for (int k = 0; k < 2; ++k) {
        const LaneElements<B> terms = right[lane_holding(pair + k, at.column)];
        sums[0] += float(factors[k]) * float(terms[0]);
        sums[1] += float(factors[k]) * float(terms[1]);
      }
    }
  }
  LaneElements<D> d;
  MSL_UNROLL for (int i = 0; i < ELEMENTS_PER_LANE; ++i) d[i] = D(sums[i]);
  return d;
}

}  // namespace msl::detail

namespace msl::metal {

template <class T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8 && detail::floating<T>, "a simdgroup_matrix is 8 x 8, of float, half or bfloat");

  detail::LaneElements<T> elements;

  simdgroup_matrix() = default;

  template <class U, enable_if_t<detail::scalar<U>, int> = 0>
  MSL_INLINE explicit simdgroup_matrix(U diagonal) {
    MSL_UNROLL for (int i = 0; i < detail::ELEMENTS_PER_LANE; ++i) {
      const detail::Cell at = detail::cell(detail::lane_index(), i);
      elements[i] = T(at.row == at.column ? float(diagonal) : 0.0f);
    }
  }

  MSL_INLINE auto& thread_elements() { return elements; }
  MSL_INLINE auto& thread_elements() const { return elements; }
};

using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <class T, int Columns, int Rows = Columns, class U>
MSL_INLINE simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  MSL_UNROLL for (int i = 0; i < detail::ELEMENTS_PER_LANE; ++i) filled.elements[i] = T(value);
  return filled;
}

// Metal has these for device and threadgroup memory alone, and converts no element types.
#define MSL_MATRIX_TRANSFERS(SPACE)                                                                               \
  template <class T>                                                                                              \
  MSL_INLINE void simdgroup_load(MSL_THREAD simdgroup_matrix<T, 8>& matrix, const SPACE detail::Given<T>* source, \
                                 ulong row_stride = 8, ulong2 origin = 0, bool transposed = false, MSL_LINE) {    \
    detail::for_each_element(row_stride, origin, transposed, line,                                                \
                             [&](int i, ulong at) { matrix.elements[i] = source[at]; });                          \
  }                                                                                                               \
  template <class T>                                                                                              \
  MSL_INLINE void simdgroup_store(simdgroup_matrix<T, 8> matrix, SPACE detail::Given<T>* target,                  \
                                  ulong row_stride = 8, ulong2 origin = 0, bool transposed = false, MSL_LINE) {   \
    detail::for_each_element(row_stride, origin, transposed, line,                                                \
                             [&](int i, ulong at) { target[at] = matrix.elements[i]; });                          \
  }
MSL_MATRIX_TRANSFERS(MSL_DEVICE)
#ifdef MSL_CHECK
MSL_MATRIX_TRANSFERS(MSL_THREADGROUP)
#endif
#undef MSL_MATRIX_TRANSFERS

// The specification shows one element type, but Apple's compiler takes any mixture.
template <class D, class A, class B, class C>
MSL_INLINE void simdgroup_multiply_accumulate(MSL_THREAD simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a,
                                              simdgroup_matrix<B, 8> b, simdgroup_matrix<C, 8> c, MSL_LINE) {
  d.elements = detail::multiply_add<D>(a.elements, b.elements, c.elements, line);
}

template <class D, class A, class B>
MSL_INLINE void simdgroup_multiply(MSL_THREAD simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a,
                                   simdgroup_matrix<B, 8> b, MSL_LINE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8>(0), line);
}

template <class T>
MSL_INLINE simdgroup_matrix<T, 8> operator*(simdgroup_matrix<T, 8> a, simdgroup_matrix<T, 8> b) {
  simdgroup_multiply(a, a, b, detail::UNKNOWN_LINE);
  return a;
}

}  // namespace msl::metal
