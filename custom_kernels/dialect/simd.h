// Barriers and SIMD-group functions. As in Metal, only the lanes that reach a call take part in it.
#pragma once

#ifndef MSL_FAST_SHUFFLES
#define MSL_FAST_SHUFFLES 0
#define MSL_LINE int line = __builtin_LINE()
#else
#define MSL_LINE int line = 0
#endif

namespace msl::detail {

constexpr int UNKNOWN_LINE = -1;  // for an operator, which can take no default argument

// Folds, in order, the values of the active lanes that `wanted` selects.
template <class T, class Op>
MSL_INLINE T fold(const Lanes<T>& lanes, uint wanted, T empty, Op op) {
  T result = empty;
  bool first = true;
  for (uint rest = lanes.active; rest; rest &= rest - 1) {
    const int from = count_bits(~rest & (rest - 1));
    const T value = lanes[from];
    if (wanted >> from & 1) {
      result = first ? value : T(op(result, value));
      first = false;
    }
  }
  return result;
}

template <class T, class Op>
MSL_INLINE T reduce(T value, int line, Op op) {
  const Lanes<T> lanes(value, line);
  if (lanes.active == 1) return value;
  if (!MSL_FAST_SHUFFLES || lanes.active != ~0u) return fold(lanes, ~0u, value, op);
  MSL_UNROLL for (int step = 1; step < 32; step *= 2) value = T(op(value, Lanes<T>(value, line).across(step)));
  return value;
}

template <class T, class Op>
MSL_INLINE T prefix(T value, bool inclusive, T identity, int line, Op op) {
  const Lanes<T> lanes(value, line);
  if (!MSL_FAST_SHUFFLES || lanes.active != ~0u) return fold(lanes, (uint(1 + inclusive) << lanes.lane) - 1, identity, op);
  MSL_UNROLL for (uint step = 1; step < 32; step *= 2) {
    const T below = Lanes<T>(value, line)[lanes.lane - step];
    if (lanes.lane >= step) value = T(op(below, value));
  }
  if (inclusive) return value;
  const T before = Lanes<T>(value, line)[lanes.lane - 1];
  return lanes.lane ? before : identity;
}

// The value `delta` lanes up, within a run of `span` lanes; past the run's end, the lane's own.
template <class T>
MSL_INLINE T shifted(T value, int delta, uint span, int line) {
  const Lanes<T> lanes(value, line);
  return lanes[lanes.lane % span + delta < span ? lanes.lane + delta : lanes.lane];
}

template <class T>
MSL_INLINE T shifted_with_fill(T value, T filling, int delta, uint span, int line) {
  const Lanes<T> lanes(value, line);
  const uint within = lanes.lane % span + delta, from = lanes.lane / span * span + within % span;
  const T moved = lanes[from], filled = Lanes<T>(filling, line)[from];
  return within < span ? moved : filled;
}

}  // namespace msl::detail

namespace msl::metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

MSL_INLINE void threadgroup_barrier(mem_flags flags, MSL_LINE) { detail::barrier(int(flags), line); }
MSL_INLINE void simdgroup_barrier(mem_flags flags, MSL_LINE) { detail::simd_barrier(int(flags), line); }

#define MSL_REDUCTION(name, ...)                                                         \
  template <class T> MSL_INLINE T simd_##name(T value, MSL_LINE) {                       \
    static_assert(sizeof(detail::Element<T>) < 8, "Metal has no 64-bit SIMD reductions"); \
    return detail::reduce(value, line, [](T a, T b) { return __VA_ARGS__; });            \
  }
MSL_REDUCTION(sum, a + b) MSL_REDUCTION(product, a * b) MSL_REDUCTION(min, min(a, b)) MSL_REDUCTION(max, max(a, b))
MSL_REDUCTION(and, a & b) MSL_REDUCTION(or, a | b) MSL_REDUCTION(xor, a ^ b)
#undef MSL_REDUCTION

#define MSL_PREFIX(name, inclusive, identity, op)                                                \
  template <class T> MSL_INLINE T simd_prefix_##name(T value, MSL_LINE) {                        \
    return detail::prefix(value, inclusive, T(identity), line, [](T a, T b) { return a op b; }); \
  }
MSL_PREFIX(inclusive_sum, true, 0, +) MSL_PREFIX(exclusive_sum, false, 0, +)
MSL_PREFIX(inclusive_product, true, 1, *) MSL_PREFIX(exclusive_product, false, 1, *)
#undef MSL_PREFIX

#define MSL_SHUFFLES(group, span)                                                                          \
  template <class T> MSL_INLINE T group##_shuffle(T value, ushort from, MSL_LINE) {                        \
    const detail::Lanes<T> lanes(value, line);                                                             \
    return lanes[span == 32 ? from : lanes.lane / span * span + from];                                     \
  }                                                                                                        \
  template <class T> MSL_INLINE T group##_broadcast(T value, ushort from, MSL_LINE) {                      \
    return group##_shuffle(value, from, line);                                                             \
  }                                                                                                        \
  template <class T> MSL_INLINE T group##_shuffle_xor(T value, ushort mask, MSL_LINE) {                    \
    return detail::Lanes<T>(value, line).across(mask);                                                     \
  }                                                                                                        \
  template <class T> MSL_INLINE T group##_shuffle_down(T value, ushort delta, MSL_LINE) {                  \
    return detail::shifted(value, delta, span, line);                                                      \
  }                                                                                                        \
  template <class T> MSL_INLINE T group##_shuffle_up(T value, ushort delta, MSL_LINE) {                    \
    return detail::shifted(value, -int(delta), span, line);                                                \
  }
MSL_SHUFFLES(simd, 32) MSL_SHUFFLES(quad, 4)
#undef MSL_SHUFFLES

template <class T> MSL_INLINE T quad_sum(T value, MSL_LINE) {
  value += quad_shuffle_xor(value, 1, line);
  return value + quad_shuffle_xor(value, 2, line);
}

template <class T> MSL_INLINE T simd_shuffle_rotate_down(T value, ushort delta, MSL_LINE) {
  const detail::Lanes<T> lanes(value, line);
  return lanes[(lanes.lane + delta) % 32];
}
template <class T> MSL_INLINE T simd_shuffle_rotate_up(T value, ushort delta, MSL_LINE) {
  return simd_shuffle_rotate_down(value, 32 - delta % 32, line);
}

template <class T>
MSL_INLINE T simd_shuffle_and_fill_down(T value, typename detail::First<T>::type filling, ushort delta, ushort span = 32, MSL_LINE) {
  return detail::shifted_with_fill(value, filling, delta, span, line);
}
template <class T>
MSL_INLINE T simd_shuffle_and_fill_up(T value, typename detail::First<T>::type filling, ushort delta, ushort span = 32, MSL_LINE) {
  return detail::shifted_with_fill(value, filling, -int(delta), span, line);
}

template <class T> MSL_INLINE T simd_broadcast_first(T value, MSL_LINE) {
  const detail::Lanes<T> lanes(value, line);
  return lanes[ctz(uint(lanes.active))];
}

struct simd_vote {
  using vote_t = ulong;
  vote_t bits;
  explicit operator vote_t() const { return bits; }
};

// Templates only so that a kernel which does not call them does not pay to compile them.
template <class T = uint> MSL_INLINE simd_vote simd_ballot(bool yes, MSL_LINE) {
  return {simd_or(T(yes) << detail::Lanes<T>(0, line).lane, line)};
}
template <class T = uint> MSL_INLINE simd_vote simd_active_threads_mask(MSL_LINE) { return {detail::Lanes<T>(0, line).active}; }
template <class T = uint> MSL_INLINE bool simd_any(bool yes, MSL_LINE) { return simd_or(T(yes), line); }
template <class T = uint> MSL_INLINE bool simd_all(bool yes, MSL_LINE) { return simd_and(T(yes), line); }
template <class T = uint> MSL_INLINE bool simd_is_first(MSL_LINE) {
  const detail::Lanes<T> lanes(0, line);
  return lanes.lane == ctz(T(lanes.active));
}

}  // namespace msl::metal
