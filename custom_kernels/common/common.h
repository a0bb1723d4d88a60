// Helpers that every mlxbridge kernel sees.

// Hints that only the one-lane CPU build defines: a loop's iterations are independent, apart from sums.
#ifndef SIMD_LOOP
#define SIMD_LOOP
#define SIMD_SUM_LOOP(...)
#endif

// UNROLL asks every compiler to unroll a loop with a constant count; GPU_UNROLL leaves it to the CPU's.
// So does OUTER_LOOP, for a loop around a short one: clang would unroll that, and vectorise this with gathers.
#if defined(__METAL_VERSION__) || defined(__CUDA_ARCH__)
#define UNROLL _Pragma("unroll")
#define GPU_UNROLL UNROLL
#define OUTER_LOOP UNROLL
#elif defined(MSL_STRICT)
#define UNROLL
#define GPU_UNROLL
#define OUTER_LOOP
#elif defined(__clang__)
#define UNROLL _Pragma("unroll")
#define GPU_UNROLL
#define OUTER_LOOP _Pragma("clang loop vectorize(disable)")
#else
#define UNROLL _Pragma("GCC unroll 64")
#define GPU_UNROLL
#define OUTER_LOOP
#endif

// N = 2 or 4 consecutive elements, from any address space and at any alignment: a view of an MLX array
// may start at any element. Only NVIDIA's compiler has to be told to use one wide access where it can.
template <int N, typename Pointer>
METAL_FUNC vec<float, N> load_vector(Pointer p) {
#ifdef __CUDA_ARCH__
  vec<decltype(detail::by_value(*p)), N> raw;
  if (size_t(p) % sizeof(raw) == 0) raw = *(const decltype(raw)*)p;
  else UNROLL for (int i = 0; i < N; ++i) raw[i] = p[i];
  return vec<float, N>(raw);
#else
  vec<float, N> v;
  UNROLL for (int i = 0; i < N; ++i) v[i] = float(p[i]);
  return v;
#endif
}

template <int N, typename T>
METAL_FUNC void store_vector(device T* p, vec<float, N> v) {
#ifdef __CUDA_ARCH__
  if (size_t(p) % sizeof(vec<T, N>) == 0) {
    *(vec<T, N>*)p = vec<T, N>(v);
    return;
  }
#endif
  UNROLL for (int i = 0; i < N; ++i) p[i] = T(v[i]);
}

template <typename Pointer> METAL_FUNC float2 load2(Pointer p) { return load_vector<2>(p); }
template <typename Pointer> METAL_FUNC float4 load4(Pointer p) { return load_vector<4>(p); }
template <typename T> METAL_FUNC void store2(device T* p, float2 v) { store_vector<2>(p, v); }
template <typename T> METAL_FUNC void store4(device T* p, float4 v) { store_vector<4>(p, v); }
