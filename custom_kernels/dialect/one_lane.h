// MSL's primitives when a threadgroup is one thread and a SIMD group one lane: nothing to synchronise.
#pragma once

#include "host_math.h"
#include "place.h"

#define MSL_LANES 1
#define MSL_PRAGMA(text) _Pragma(#text)
#define SIMD_LOOP MSL_PRAGMA(omp simd)
#define SIMD_SUM_LOOP(...) MSL_PRAGMA(omp simd reduction(+ : __VA_ARGS__))

#ifndef MSL_CHECK
#define MSL_PRINT __builtin_printf
#define MSL_THREADGROUP_VARIABLE(name, type) alignas(64) type name
#endif

namespace msl::detail {

MSL_INLINE unsigned lane_index() { return 0; }
template <class Text> MSL_INLINE void require(bool, Text, int) {}
MSL_INLINE void barrier(int, int) {}
MSL_INLINE void simd_barrier(int, int) {}

template <class T>
struct Lanes {
  static constexpr unsigned active = 1, lane = 0;
  T mine;

  MSL_INLINE Lanes(T value, int) : mine(value) {}
  MSL_INLINE T operator[](unsigned) const { return mine; }
  MSL_INLINE T across(unsigned) const { return mine; }
};

MSL_INLINE unsigned compare_and_swap(unsigned* word, unsigned expected, unsigned desired) {
  return __sync_val_compare_and_swap(word, expected, desired);
}

}  // namespace msl::detail

#include "library.h"
