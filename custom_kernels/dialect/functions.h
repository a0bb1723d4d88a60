// MSL's maths, integer, relational and geometric functions, for scalars and vectors.
// Metal has one overload per type, so it finds a call with mixed types ambiguous; so do these.
#pragma once

namespace msl::detail {

template <class... A> constexpr bool numeric = (scalar<Element<A>> && ...);
template <class T, class... A> constexpr bool has = (is_same_v<T, Element<A>> || ...);
template <class A, class...> struct First { using type = A; };

template <class... A>
struct RealResult {
  static_assert(widest<A...>() > 1 || (has<float, A...> + has<half, A...> + has<bfloat, A...> > 0 && !(has<float, A...> && has<half, A...>)),
                "ambiguous call in Metal: cast the arguments to one floating-point type");
  using Short = conditional_t<has<half, A...>, half, bfloat>;
  using type = conditional_t<has<float, A...> || has<half, A...> == has<bfloat, A...>, float, Short>;
};

// `fast::` and `precise::` have float overloads, and MLX adds bfloat ones.
template <class... A>
struct SingleResult {
  using type = conditional_t<(is_same_v<Element<A>, bfloat> && ...), bfloat, float>;
};

template <class... A>
struct OrderedResult {
  using Leading = Element<typename First<A...>::type>;
  static constexpr bool same = (is_same_v<Leading, Element<A>> && ...);
  static_assert(same || widest<A...>() > 1 || (one_of<A, float, bfloat> && ...) || (one_of<A, int, bool> && ...),
                "ambiguous call in Metal: cast the arguments to one type");
  using type = conditional_t<same, Leading, decltype((Element<A>() + ...))>;
};

MSL_INLINE float unit_clamp(float x) { return MSL_LIBM(fmin)(MSL_LIBM(fmax)(x, 0.0f), 1.0f); }

// sin(pi (x + quarters / 2)), exact at multiples of one half.
MSL_INLINE float sine_of_half_turns(float x, int quarters) {
  const float turn = x - 2.0f * MSL_LIBM(rint)(0.5f * x), nearest = MSL_LIBM(rint)(2.0f * turn);
  const float angle = M_PI_F * (turn - 0.5f * nearest);
  const int quadrant = (nearest == nearest ? int(nearest) : 0) + quarters;
  const float value = quadrant & 1 ? MSL_LIBM(cos)(angle) : MSL_LIBM(sin)(angle);
  return quadrant & 2 ? -value : value;
}

// A NaN loses to a number, as in fmin and fmax.
template <class T> MSL_INLINE constexpr T lesser(T a, T b) { return b < a || a != a ? b : a; }
template <class T> MSL_INLINE constexpr T greater(T a, T b) { return a < b || a != a ? b : a; }
#ifdef __CUDA_ARCH__
MSL_INLINE float lesser(float a, float b) { return fminf(a, b); }
MSL_INLINE float greater(float a, float b) { return fmaxf(a, b); }
#endif

template <class T> MSL_INLINE constexpr T magnitude(T a) {
  if constexpr (floating<T>) return T(MSL_LIBM(fabs)(float(a)));
  else return a < T(0) ? T(-a) : a;
}

template <class T> MSL_INLINE constexpr ulong unsigned_bits(T a) { return ulong(a) & (~0ul >> (64 - 8 * sizeof(T))); }

template <class T> MSL_INLINE T reversed_bits(T a) {
  ulong result = 0;
  for (uint bit = 0; bit < 8 * sizeof(T); ++bit) result = result << 1 | (ulong(a) >> bit & 1);
  return T(result);
}

}  // namespace msl::detail

// `name` applies a lambda to each element, converted to `Work`. `Rule` gives T, the overload's type.
#define MSL_ELEMENTWISE(Rule, Work, Result, name, ...)                                            \
  template <class... A, enable_if_t<detail::numeric<A...>, int> = 0>                              \
  MSL_INLINE constexpr auto name(A... a) {                                                        \
    using T = typename detail::Rule<A...>::type;                                                  \
    constexpr int n = detail::widest<A...>();                                                     \
    MSL_RETURN_EACH(Result, n, (__VA_ARGS__)(Work(detail::element(a, i))...))                     \
  }
#define MSL_REAL1(Rule, name, ...) MSL_ELEMENTWISE(Rule, float, T, name, [](float x) { return __VA_ARGS__; })
#define MSL_REAL2(Rule, name, ...) MSL_ELEMENTWISE(Rule, float, T, name, [](float x, float y) { return __VA_ARGS__; })
#define MSL_REAL3(Rule, name, ...) \
  MSL_ELEMENTWISE(Rule, float, T, name, [](float x, float y, float z) { return __VA_ARGS__; })
#define MSL_C1(Rule, name) MSL_REAL1(Rule, name, MSL_LIBM(name)(x))
#define MSL_C2(Rule, name) MSL_REAL2(Rule, name, MSL_LIBM(name)(x, y))
#define MSL_TEST(name, ...) MSL_ELEMENTWISE(RealResult, float, bool, name, [](float x) { return __VA_ARGS__; })
#define MSL_ORDERED(name, ...) MSL_ELEMENTWISE(OrderedResult, T, T, name, __VA_ARGS__)

// What `metal::`, `fast::` and `precise::` have in common.
#define MSL_MATH(R)                                                                                              \
  MSL_C1(R, acos) MSL_C1(R, acosh) MSL_C1(R, asin) MSL_C1(R, asinh) MSL_C1(R, atan) MSL_C1(R, atanh)             \
  MSL_C1(R, ceil) MSL_C1(R, cos) MSL_C1(R, cosh) MSL_C1(R, exp2) MSL_C1(R, fabs) MSL_C1(R, floor)                \
  MSL_C1(R, log2) MSL_C1(R, log10) MSL_C1(R, rint) MSL_C1(R, round) MSL_C1(R, sin) MSL_C1(R, sinh)               \
  MSL_C1(R, sqrt) MSL_C1(R, tan) MSL_C1(R, tanh) MSL_C1(R, trunc)                                                \
  MSL_C2(R, atan2) MSL_C2(R, copysign) MSL_C2(R, fdim) MSL_C2(R, fmod) MSL_C2(R, pow)                            \
  MSL_REAL1(R, exp10, MSL_LIBM(pow)(10.0f, x))                                                                   \
  MSL_REAL1(R, fract, MSL_LIBM(fmin)(x - MSL_LIBM(floor)(x), 0x1.fffffep-1f))                                    \
  MSL_REAL1(R, rsqrt, detail::reciprocal_root(x))                                                                \
  MSL_REAL1(R, saturate, detail::unit_clamp(x))                                                                  \
  MSL_REAL1(R, sinpi, detail::sine_of_half_turns(x, 0))                                                          \
  MSL_REAL1(R, cospi, detail::sine_of_half_turns(x, 1))                                                          \
  MSL_REAL1(R, tanpi, detail::sine_of_half_turns(x, 0) / detail::sine_of_half_turns(x, 1))                       \
  MSL_REAL2(R, divide, x / y)                                                                                    \
  MSL_REAL2(R, fmax, detail::greater(x, y))                                                                      \
  MSL_REAL2(R, fmin, detail::lesser(x, y))                                                                       \
  MSL_REAL2(R, powr, x < 0.0f ? NAN : MSL_LIBM(pow)(x, y))                                                       \
  MSL_REAL2(R, ldexp, MSL_LIBM(ldexp)(x, int(y)))                                                                \
  MSL_REAL3(R, fma, MSL_LIBM(fma)(x, y, z))                                                                      \
  template <class T, class Cosine> MSL_INLINE T sincos(T x, Cosine& cosine) { cosine = T(cos(x)); return T(sin(x)); }

#define MSL_SINGLE_MATH                                               \
  MSL_MATH(SingleResult)                                              \
  MSL_REAL1(SingleResult, abs, MSL_LIBM(fabs)(x))                     \
  MSL_REAL2(SingleResult, max, detail::greater(x, y))                 \
  MSL_REAL2(SingleResult, min, detail::lesser(x, y))                  \
  MSL_REAL3(SingleResult, clamp, detail::lesser(detail::greater(x, y), z))

namespace msl::metal {

namespace precise {
MSL_SINGLE_MATH MSL_C1(SingleResult, exp) MSL_C1(SingleResult, log)
}

namespace fast {
MSL_SINGLE_MATH MSL_REAL1(SingleResult, exp, detail::fast_exp(x)) MSL_REAL1(SingleResult, log, detail::fast_log(x))
}

MSL_MATH(RealResult) MSL_C1(RealResult, exp) MSL_C1(RealResult, log) MSL_C2(RealResult, nextafter)
MSL_REAL1(RealResult, sign, x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == x ? x : 0.0f)
MSL_REAL2(RealResult, step, y < x ? 0.0f : 1.0f)
MSL_REAL3(RealResult, mix, x + (y - x) * z)
MSL_REAL3(RealResult, smoothstep, [](float t) { return t * t * (3.0f - 2.0f * t); }(detail::unit_clamp((z - x) / (y - x))))

MSL_TEST(isnan, x != x)
MSL_TEST(isinf, MSL_LIBM(fabs)(x) == INFINITY)
MSL_TEST(isfinite, MSL_LIBM(fabs)(x) < INFINITY)
MSL_TEST(signbit, as_type<int>(x) < 0)

MSL_ORDERED(abs, [](T x) { return detail::magnitude(x); })
MSL_ORDERED(min, [](T x, T y) { return detail::lesser(x, y); })
MSL_ORDERED(max, [](T x, T y) { return detail::greater(x, y); })
MSL_ORDERED(min3, [](T x, T y, T z) { return detail::lesser(detail::lesser(x, y), z); })
MSL_ORDERED(max3, [](T x, T y, T z) { return detail::greater(detail::greater(x, y), z); })
MSL_ORDERED(clamp, [](T x, T low, T high) { return detail::lesser(detail::greater(x, low), high); })
MSL_ORDERED(popcount, [](T x) { return detail::count_bits(detail::unsigned_bits(x)); })
MSL_ORDERED(clz, [](T x) { return detail::leading_zeros(detail::unsigned_bits(x)) - (64 - 8 * int(sizeof(T))); })
MSL_ORDERED(ctz, [](T x) { return detail::count_bits(detail::unsigned_bits(T(~x & (x - 1)))); })
MSL_ORDERED(reverse_bits, [](T x) { return detail::reversed_bits(x); })
MSL_ORDERED(mulhi, [](T x, T y) {
  static_assert(sizeof(T) < 8, "mulhi is not supported for 64-bit integers");
  return ulong(x) * ulong(y) >> 8 * sizeof(T);
})

template <class T>
MSL_INLINE T extract_bits(T x, uint offset, uint count) {
  using Wide = conditional_t<is_signed_v<T>, long, ulong>;
  return count ? T(Wide(ulong(x) << (64 - offset - count)) >> (64 - count)) : T(0);
}

template <class A, class B, class C>
MSL_INLINE constexpr auto select(A a, B b, C choose_b) {
  using T = typename detail::OrderedResult<A, B>::type;
  constexpr int n = detail::widest<A, B, C>();
  MSL_RETURN_EACH(T, n, detail::element(choose_b, i) ? T(detail::element(b, i)) : T(detail::element(a, i)))
}

template <class A> MSL_INLINE constexpr bool any(A a) {
  bool result = false;
  MSL_UNROLL for (int i = 0; i < detail::Traits<A>::width; ++i) result |= bool(detail::element(a, i));
  return result;
}
template <class A> MSL_INLINE constexpr bool all(A a) { return !any(!a); }

template <class A, class B, enable_if_t<(detail::width<A> > 1), int> = 0>
MSL_INLINE constexpr detail::Element<A> dot(A a, B b) {
  const auto products = a * b;
  auto sum = products[0];
  MSL_UNROLL for (int i = 1; i < detail::Traits<A>::width; ++i) sum += products[i];
  return sum;
}
template <class A> MSL_INLINE auto length_squared(A a) { return dot(a, a); }
template <class A> MSL_INLINE auto length(A a) { return sqrt(dot(a, a)); }
template <class A> MSL_INLINE auto distance(A a, A b) { return length(a - b); }
template <class A> MSL_INLINE auto normalize(A a) { return a * rsqrt(dot(a, a)); }
template <class A> MSL_INLINE auto cross(A a, A b) {
  return a.swizzle(1, 2, 0) * b.swizzle(2, 0, 1) - a.swizzle(2, 0, 1) * b.swizzle(1, 2, 0);
}

}  // namespace msl::metal
