// `printf`, which Metal lacks. It takes half and bfloat as it takes float.
#pragma once

namespace msl::detail {

template <class T>
MSL_INLINE auto printable(T value) {
  static_assert(scalar<T> || !__is_class(T), "printf takes scalars: pass a vector's elements one by one");
  if constexpr (is_short<T>) return float(value);
  else return value;
}

}  // namespace msl::detail

namespace msl {

template <class Format, class... Values>
MSL_INLINE void printf(Format format, Values... values) {
  MSL_PRINT(format, detail::printable(values)...);
}

}  // namespace msl
