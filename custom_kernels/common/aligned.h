// Runs of N neighbouring elements that start on a multiple of their size, or of 16 bytes. Only NVIDIA's compiler
// has to be told to move them in one access. An array that a kernel wrote starts on such a boundary; a caller's may not.

#if __CUDA_ARCH__ >= 800
METAL_FUNC uint bfloat_pair(float first, float second) {
  uint pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

METAL_FUNC float bfloat_in(uint pair, int place) {
  return as_type<float>(place ? pair & 0xffff0000 : pair << 16);
}

template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Aligned {
  T element[N];
};
#endif

template <int N, typename Pointer>
METAL_FUNC void read_aligned(thread float* to, Pointer from) {
#if __CUDA_ARCH__ >= 800
  using T = decltype(detail::by_value(from[0]));
  if constexpr (is_same_v<T, bfloat>) {
    const auto run = *(const Aligned<uint, N / 2>*)&from[0];
    UNROLL for (int i = 0; i < N; ++i) to[i] = bfloat_in(run.element[i / 2], i % 2);
  } else {
    const auto run = *(const Aligned<T, N>*)&from[0];
    UNROLL for (int i = 0; i < N; ++i) to[i] = run.element[i];
  }
#else
  UNROLL for (int i = 0; i < N; ++i) to[i] = float(from[i]);
#endif
}

template <int N, typename T>
METAL_FUNC void write_aligned(device T* to, thread const float* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same_v<T, bfloat>) {
    Aligned<uint, N / 2> run;
    UNROLL for (int i = 0; i < N; i += 2) run.element[i / 2] = bfloat_pair(from[i], from[i + 1]);
    *(decltype(run)*)to = run;
  } else {
    Aligned<T, N> run;
    UNROLL for (int i = 0; i < N; ++i) run.element[i] = T(from[i]);
    *(decltype(run)*)to = run;
  }
#else
  UNROLL for (int i = 0; i < N; ++i) to[i] = T(from[i]);
#endif
}
