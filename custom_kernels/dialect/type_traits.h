// MSL's type traits.
#pragma once

namespace msl::metal {

template <class T> struct remove_reference { using type = T; };
template <class T> struct remove_reference<T&> { using type = T; };
template <class T> struct remove_reference<T&&> { using type = T; };
template <class T> struct remove_const { using type = T; };
template <class T> struct remove_const<const T> { using type = T; };
template <class T> struct remove_volatile { using type = T; };
template <class T> struct remove_volatile<volatile T> { using type = T; };
template <class T> using remove_reference_t = typename remove_reference<T>::type;
template <class T> using remove_const_t = typename remove_const<T>::type;
template <class T> using remove_volatile_t = typename remove_volatile<T>::type;
template <class T> using remove_cv_t = remove_const_t<remove_volatile_t<T>>;
template <class T> struct remove_cv { using type = remove_cv_t<T>; };

#define MSL_TRAIT(name, ...)                                                        \
  template <class Qualified, class T = remove_cv_t<Qualified>>                      \
  struct name : bool_constant<(__VA_ARGS__)> {};                                    \
  template <class T> constexpr bool name##_v = name<T>::value;
MSL_TRAIT(is_integral, detail::integral<T>)
MSL_TRAIT(is_floating_point, detail::floating<T>)
MSL_TRAIT(is_arithmetic, detail::scalar<T>)
MSL_TRAIT(is_unsigned, detail::one_of<T, bool, uchar, ushort, uint, ulong>)
MSL_TRAIT(is_signed, is_arithmetic_v<T> && !is_unsigned_v<T>)
#undef MSL_TRAIT

template <class T>
struct numeric_limits {
  static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + is_signed_v<T>)); }
  static constexpr T min() { return is_signed_v<T> ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
};

#define MSL_FLOAT_LIMITS(T, largest, smallest, step)        \
  template <>                                               \
  struct numeric_limits<T> {                                \
    static constexpr T max() { return T(largest); }         \
    static constexpr T min() { return T(smallest); }        \
    static constexpr T lowest() { return T(-largest); }     \
    static constexpr T epsilon() { return T(step); }        \
    static constexpr T infinity() { return T(INFINITY); }   \
    static constexpr T quiet_NaN() { return T(NAN); }       \
  };
MSL_FLOAT_LIMITS(float, FLT_MAX, FLT_MIN, FLT_EPSILON)
MSL_FLOAT_LIMITS(half, 65504.0f, 0x1p-14f, 0x1p-10f)
MSL_FLOAT_LIMITS(bfloat, 0x1.fep127f, FLT_MIN, 0x1p-7f)
#undef MSL_FLOAT_LIMITS

}  // namespace msl::metal
