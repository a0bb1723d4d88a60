// MSL's scalar types and constants.
#pragma once

#define INFINITY __builtin_bit_cast(float, 0x7f800000u)
#define NAN __builtin_bit_cast(float, 0x7fc00000u)
#define MAXFLOAT 3.40282347e+38f
#define HUGE_VALF INFINITY
#define FLT_MAX MAXFLOAT
#define FLT_MIN 1.17549435e-38f
#define FLT_EPSILON 1.19209290e-7f
#define HALF_MAX half(65504.0f)
#define MAXHALF HALF_MAX
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define M_E_F 2.71828182846f
#define M_LOG2E_F 1.44269504089f
#define M_LOG10E_F 0.434294481903f
#define M_LN2_F 0.693147180560f
#define M_LN10_F 2.30258509299f
#define M_PI_F 3.14159265359f
#define M_PI_2_F 1.57079632679f
#define M_PI_4_F 0.785398163397f
#define M_1_PI_F 0.318309886184f
#define M_2_PI_F 0.636619772368f
#define M_2_SQRTPI_F 1.12837916710f
#define M_SQRT2_F 1.41421356237f
#define M_SQRT1_2_F 0.707106781187f

namespace msl {

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

namespace metal {

template <class T, T V> struct integral_constant { static constexpr T value = V; };
template <bool B> using bool_constant = integral_constant<bool, B>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
template <class A, class B> struct is_same : false_type {};
template <class A> struct is_same<A, A> : true_type {};
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <bool B, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;
template <bool B, class T, class F> struct conditional { using type = F; };
template <class T, class F> struct conditional<true, T, F> { using type = T; };
template <bool B, class T, class F> using conditional_t = typename conditional<B, T, F>::type;

template <class To, class From>
MSL_INLINE constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of the same size");
  return __builtin_bit_cast(To, value);
}

}  // namespace metal

namespace detail {

using metal::as_type;
using metal::conditional_t;
using metal::enable_if_t;
using metal::is_same_v;

template <class T, class... Options> constexpr bool one_of = (is_same_v<T, Options> || ...);
template <class T>
constexpr bool integral = one_of<T, bool, char, int8_t, uchar, short, ushort, int, uint, long, ulong>;

// `?:` without a branch, so that loops vectorise under every compiler.
MSL_INLINE constexpr uint choose(bool condition, uint yes, uint no) { return no ^ ((yes ^ no) & -uint(condition)); }

// Conversions round to nearest even.
struct HalfFormat {
  static MSL_INLINE constexpr ushort narrow(float value) {
#ifdef __CUDA_ARCH__
    if (!__builtin_is_constant_evaluated()) return to_half(value);
#endif
    const uint bits = as_type<uint>(value), size = bits & 0x7fffffff;
    const uint normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const uint tiny = as_type<uint>(as_type<float>(choose(size < 0x38800000, size, 0)) + 0.5f) - 0x3f000000;
    const uint finite = choose(size < 0x38800000, tiny, normal), huge = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    return ushort((bits >> 16 & 0x8000) | choose(size < 0x47800000, finite, huge));
  }

  static MSL_INLINE constexpr float widen(ushort bits) {
#ifdef __CUDA_ARCH__
    if (!__builtin_is_constant_evaluated()) return from_half(bits);
#endif
    const uint size = bits & 0x7fff;
    const uint normal = (size << 13) + choose(size >= 0x7c00, 0x70000000, 0x38000000);
    const uint tiny = as_type<uint>(float(int(size)) * 0x1p-24f);
    return as_type<float>(uint(bits & 0x8000) << 16 | choose(size < 0x400, tiny, normal));
  }
};

struct BrainFormat {
  static MSL_INLINE constexpr ushort narrow(float value) {
#if __CUDA_ARCH__ >= 800
    if (!__builtin_is_constant_evaluated()) return to_bfloat(value);
#endif
    const uint bits = as_type<uint>(value);
    return ushort(choose((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
  }

  static MSL_INLINE constexpr float widen(ushort bits) { return as_type<float>(uint(bits) << 16); }
};

template <class Format> struct Short;

}  // namespace detail

using half = detail::Short<detail::HalfFormat>;
using bfloat = detail::Short<detail::BrainFormat>;

namespace detail {

template <class T> constexpr bool is_short = one_of<T, half, bfloat>;
template <class T> constexpr bool floating = one_of<T, float, half, bfloat>;
template <class T> constexpr bool scalar = integral<T> || floating<T>;

// A 16-bit float. As in Metal, no other floating type converts to bfloat without a cast, nor bfloat to half.
template <class Format>
struct Short {
  ushort bits;

  template <class T>
  static constexpr bool implicit = integral<T> || (is_same_v<T, float> && is_same_v<Format, HalfFormat>);

  Short() = default;
  template <class T, enable_if_t<implicit<T>, int> = 0>
  MSL_INLINE constexpr Short(T value) : bits(Format::narrow(float(value))) {}
  template <class T, enable_if_t<floating<T> && !implicit<T>, long> = 0>
  MSL_INLINE constexpr explicit Short(T value) : bits(Format::narrow(float(value))) {}

  MSL_INLINE constexpr operator float() const { return Format::widen(bits); }
  MSL_INLINE constexpr Short operator-() const { return as_type<Short>(ushort(bits ^ 0x8000)); }
  MSL_INLINE constexpr Short operator+() const { return *this; }

#define MSL_UPDATE(op) \
  template <class T>   \
  MSL_INLINE constexpr Short& operator op##=(T other) { return *this = Short(*this op other); }
  MSL_UPDATE(+) MSL_UPDATE(-) MSL_UPDATE(*) MSL_UPDATE(/)
#undef MSL_UPDATE
};

// The type of arithmetic on an A and a B, at least one of which is floating.
template <class A, class B>
using Wider = conditional_t<is_same_v<A, B> || integral<B>, A, conditional_t<integral<A>, B, float>>;

template <class A, class B> constexpr bool mixes_short = scalar<A> && scalar<B> && (is_short<A> || is_short<B>);

#define MSL_SHORT_OPERATOR(op)                                                 \
  template <class A, class B, enable_if_t<mixes_short<A, B>, int> = 0>         \
  MSL_INLINE constexpr Wider<A, B> operator op(A a, B b) {                     \
    return Wider<A, B>(float(Wider<A, B>(a)) op float(Wider<A, B>(b)));        \
  }
MSL_SHORT_OPERATOR(+) MSL_SHORT_OPERATOR(-) MSL_SHORT_OPERATOR(*) MSL_SHORT_OPERATOR(/)
#undef MSL_SHORT_OPERATOR

// One arm of `c ? a : b`. C++ finds no common type for a class and a number that convert both ways.
template <class T> T by_value(T);

template <class Other, class T>
MSL_INLINE constexpr auto arm(T value) {
  if constexpr (mixes_short<T, Other>) return Wider<T, Other>(value);
  else return value;
}

}  // namespace detail

namespace metal {

template <class T, size_t N>
struct array {
  T elements[N];

  constexpr auto& operator[](size_t i) { return elements[i]; }
  constexpr auto& operator[](size_t i) const { return elements[i]; }
  constexpr size_t size() const { return N; }
};

}  // namespace metal

using namespace metal;

}  // namespace msl
