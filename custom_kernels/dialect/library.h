// Metal's standard library and MLX's prelude, written once over the primitives that a target defines.
// Kernels compile inside `namespace msl`, where these names hide the C library's and CUDA's.
#pragma once

#ifndef MSL_DEVICE
#define MSL_CONSTANT
#define MSL_DEVICE
#define MSL_THREAD
#define MSL_THREADGROUP
#endif

#define METAL_FUNC MSL_INLINE

// In order of dependence.
#include "scalars.h"
#include "type_traits.h"
#include "vectors.h"
#include "functions.h"
#include "matrices.h"
#include "simd.h"
#include "atomics.h"
#include "simdgroup_matrix.h"
#include "mlx_prelude.h"
#include "debugging.h"

namespace msl::detail {

// An untyped argument, which takes the type of the pointer or reference parameter that it is passed to.
struct Address {
  void* address;
  template <class T> MSL_INLINE operator T*() const { return (T*)address; }
};

struct Value {
  void* address;
  template <class T> MSL_INLINE operator T&() const { return *(T*)address; }
};

}  // namespace msl::detail
