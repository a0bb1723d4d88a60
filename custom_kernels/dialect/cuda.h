// MSL's primitives on CUDA. MSL_CONVERGED promises that whole SIMD groups reach each SIMD function.
#pragma once

#include "place.h"

#define MSL_INLINE __forceinline__
#define MSL_LIBM(name) ::name##f
#define MSL_UNROLL _Pragma("unroll")
#define MSL_THREADGROUP_VARIABLE(name, type) __shared__ __align__(16) type name
#define MSL_VECTOR_ALIGNMENT(element, vector) (vector)
#define MSL_FAST_SHUFFLES 1
#define MSL_LANES 32
#define MSL_PRINT ::printf

namespace msl::detail {

// A launch whose threadgroups are all full, and which CUDA's own grid can express.
MSL_INLINE Place native_place() {
  const Triple size{blockDim.x, blockDim.y, blockDim.z};
#ifdef MSL_CONVERGED
  const Triple position{threadIdx.x, 0, 0};
#else
  const Triple position{threadIdx.x, threadIdx.y, threadIdx.z};
#endif
  return {{gridDim.x * size.x, gridDim.y * size.y, gridDim.z * size.z},
          {gridDim.x, gridDim.y, gridDim.z},
          size,
          {blockIdx.x, blockIdx.y, blockIdx.z},
          size,
          position,
          position.x + size.x * (position.y + size.y * position.z),
          32};
}

// Any other launch runs as a line of blocks. A partial threadgroup's spare threads must return.
MSL_INLINE Place flattened_place(Triple grid, Triple size) {
  Place place;
  place.set_dispatch(grid, size, 32);
  place.set_group(blockIdx.x);
  place.set_thread(threadIdx.x);
  return place;
}

MSL_INLINE unsigned active_lanes() {
#ifdef MSL_CONVERGED
  return ~0u;
#else
  return __activemask();
#endif
}

MSL_INLINE unsigned lane_index() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

MSL_INLINE void require(bool, const char*, int) {}
MSL_INLINE void barrier(int, int) { __syncthreads(); }
MSL_INLINE void simd_barrier(int, int) { __syncwarp(active_lanes()); }

// One value from each active lane of the SIMD group.
template <class T>
struct Lanes {
  T mine;
  unsigned active, lane;

  MSL_INLINE Lanes(T value, int) : mine(value), active(active_lanes()), lane(lane_index()) {}

  MSL_INLINE T operator[](unsigned from) const {
    return moved([&](unsigned word) { return __shfl_sync(active, word, from); });
  }

  MSL_INLINE T across(unsigned mask) const {
    return moved([&](unsigned word) { return __shfl_xor_sync(active, word, mask); });
  }

  template <class Shuffle>
  MSL_INLINE T moved(Shuffle shuffle) const {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &mine, sizeof(T));
    MSL_UNROLL for (unsigned& word : words) word = shuffle(word);
    T result;
    memcpy(&result, words, sizeof(T));
    return result;
  }
};

// Stores `desired` if the word holds `expected`. Returns what it held.
MSL_INLINE unsigned compare_and_swap(unsigned* word, unsigned expected, unsigned desired) {
  return atomicCAS(word, expected, desired);
}

MSL_INLINE int count_bits(unsigned long long x) { return __popcll(x); }
MSL_INLINE int leading_zeros(unsigned long long x) { return __clzll(x); }

MSL_INLINE unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

MSL_INLINE float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

MSL_INLINE unsigned short to_bfloat(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// As __expf, without the three instructions that keep denormal results.
MSL_INLINE float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}

MSL_INLINE float fast_log(float x) { return __logf(x); }
MSL_INLINE float reciprocal_root(float x) { return rsqrtf(x); }

}  // namespace msl::detail

#include "library.h"
