// MSL's atomics: 32-bit int, uint and float, with relaxed ordering.
#pragma once

namespace msl::metal {

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  static_assert(detail::one_of<T, int, uint, float>, "atomics are supported for int, uint and float only");
  using value_type = T;
  uint bits;
};

using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;

}  // namespace msl::metal

namespace msl::detail {

template <class T> using Given = typename First<T>::type;  // converts to T without deducing it

// Replaces the value by update(value), and returns the old one.
template <class T, class Update>
MSL_INLINE T modify(volatile const atomic<T>* object, Update update) {
  uint* word = const_cast<uint*>(&object->bits);
  for (uint expected = 0;;) {
    const uint held = compare_and_swap(word, expected, as_type<uint>(T(update(as_type<T>(expected)))));
    if (held == expected) return as_type<T>(held);
    expected = held;
  }
}

}  // namespace msl::detail

namespace msl::metal {

template <class T>
MSL_INLINE T atomic_load_explicit(volatile const atomic<T>* object, memory_order) {
  return as_type<T>(detail::compare_and_swap(const_cast<uint*>(&object->bits), 0, 0));
}

#define MSL_ATOMIC(name, allowed, ...)                                                                  \
  template <class T>                                                                                    \
  MSL_INLINE T atomic_##name##_explicit(volatile atomic<T>* object, detail::Given<T> b, memory_order) { \
    static_assert(allowed, "Metal has no atomic_" #name "_explicit for float");                         \
    return detail::modify(object, [b](T a) { return __VA_ARGS__; });                                    \
  }
MSL_ATOMIC(exchange, true, b) MSL_ATOMIC(store, true, b) MSL_ATOMIC(fetch_sub, true, a - b)
MSL_ATOMIC(fetch_min, is_integral_v<T>, min(a, b)) MSL_ATOMIC(fetch_max, is_integral_v<T>, max(a, b))
MSL_ATOMIC(fetch_and, is_integral_v<T>, a & b) MSL_ATOMIC(fetch_or, is_integral_v<T>, a | b)
MSL_ATOMIC(fetch_xor, is_integral_v<T>, a ^ b)
#ifdef __CUDA_ARCH__
template <class T>
MSL_INLINE T atomic_fetch_add_explicit(volatile atomic<T>* object, detail::Given<T> b, memory_order) {
  return atomicAdd((T*)object, b);
}
#else
MSL_ATOMIC(fetch_add, true, a + b)
#endif
#undef MSL_ATOMIC

template <class T>
MSL_INLINE bool atomic_compare_exchange_weak_explicit(volatile atomic<T>* object, detail::Given<T>* expected,
                                                      detail::Given<T> desired, memory_order, memory_order) {
  const uint hoped = as_type<uint>(*expected);
  const uint held = detail::compare_and_swap(const_cast<uint*>(&object->bits), hoped, as_type<uint>(desired));
  *expected = as_type<T>(held);
  return held == hoped;
}

}  // namespace msl::metal
