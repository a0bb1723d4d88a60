// The names that MLX declares ahead of every custom Metal kernel.
#pragma once

#define MLX_MTL_PRAGMA_UNROLL MSL_UNROLL

namespace msl {

using float16_t = half;
using bfloat16_t = bfloat;

MSL_INLINE uint16_t bfloat16_to_uint16(bfloat x) { return x.bits; }
MSL_INLINE bfloat uint16_to_bfloat16(uint16_t x) { return as_type<bfloat>(x); }

struct complex64_t {
  float real, imag;

  complex64_t() = default;
  constexpr complex64_t(float real, float imag) : real(real), imag(imag) {}
  template <class T, enable_if_t<detail::scalar<T>, int> = 0>
  constexpr complex64_t(T x) : real(x), imag(0) {}
  constexpr complex64_t(float2 v) : real(v.x), imag(v.y) {}
  constexpr operator float2() const { return {real, imag}; }
  template <class T, enable_if_t<detail::scalar<T>, int> = 0>
  constexpr explicit operator T() const { return T(real); }

  constexpr complex64_t operator-() const { return {-real, -imag}; }
  constexpr complex64_t& operator+=(complex64_t z) { return *this = *this + z; }

  friend constexpr complex64_t operator+(complex64_t a, complex64_t b) { return {a.real + b.real, a.imag + b.imag}; }
  friend constexpr complex64_t operator-(complex64_t a, complex64_t b) { return {a.real - b.real, a.imag - b.imag}; }
  friend constexpr complex64_t operator*(complex64_t a, complex64_t b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  friend constexpr complex64_t operator/(complex64_t a, complex64_t b) {
    const float norm = b.real * b.real + b.imag * b.imag;
    const complex64_t scaled = a * complex64_t(b.real, -b.imag);
    return {scaled.real / norm, scaled.imag / norm};
  }
  friend constexpr bool operator==(complex64_t a, complex64_t b) { return a.real == b.real && a.imag == b.imag; }
};

template <class T, bool = detail::floating<T>>
struct Limits {
  static constexpr T max = numeric_limits<T>::max(), min = numeric_limits<T>::min();
  static constexpr T finite_max = max, finite_min = min;
};

template <class T>
struct Limits<T, true> {
  static constexpr T max = T(INFINITY), min = T(-INFINITY);
  static constexpr T finite_max = numeric_limits<T>::max(), finite_min = numeric_limits<T>::lowest();
};

template <bool Condition, class T, class F> using ConditionalType = conditional<Condition, T, F>;

template <class T, class U> MSL_INLINE T ceildiv(T count, U step) { return (count + step - 1) / step; }

MSL_INLINE float log1p(float x) { return MSL_LIBM(log1p)(x); }
MSL_INLINE bfloat log1p(bfloat x) { return bfloat(log1p(float(x))); }

// The offset of a row-major element number in a strided array.
template <class Index = int64_t>
MSL_INLINE Index elem_to_loc(Index element, MSL_CONSTANT const int* shape, MSL_CONSTANT const int64_t* strides, int ndim) {
  Index offset = 0;
  while (ndim-- > 0) {
    offset += element % shape[ndim] * Index(strides[ndim]);
    element /= shape[ndim];
  }
  return offset;
}

// The same for a position whose x and y index the last two axes, and whose z counts through the others.
template <class Index = int64_t>
MSL_INLINE Index elem_to_loc(uint3 at, MSL_CONSTANT const int* shape, MSL_CONSTANT const int64_t* strides, int ndim) {
  return elem_to_loc<Index>(Index(at.z), shape, strides, ndim - 2) + at.y * Index(strides[ndim - 2]) +
         at.x * Index(strides[ndim - 1]);
}

template <class Index = int64_t>
MSL_INLINE Index elem_to_loc_1(uint at, MSL_CONSTANT const int64_t& stride) { return at * Index(stride); }

template <class Index = int64_t>
MSL_INLINE Index elem_to_loc_2(uint2 at, MSL_CONSTANT const int64_t* strides) {
  return at.y * Index(strides[0]) + at.x * Index(strides[1]);
}

template <class Index = int64_t>
MSL_INLINE Index elem_to_loc_3(uint3 at, MSL_CONSTANT const int64_t* strides) {
  return at.z * Index(strides[0]) + elem_to_loc_2<Index>(uint2(at.x, at.y), strides + 1);
}

}  // namespace msl
