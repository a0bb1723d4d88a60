// Runs of N neighbouring elements that start on a multiple of their size, or of 16 bytes. Only NVIDIA's compiler
// has to be told to move them in one access. An array that a kernel wrote starts on such a boundary, but a
// caller's may not.

#if __CUDA_ARCH__ >= 800

METAL_FUNC uint bfloat_pair(float first, float second) {
  uint pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

METAL_FUNC float bfloat_in(uint pair, int place) {
  return as_type<float>(place ? pair & 0xffff0000 : pair << 16);
}

// It holds whole registers, so that nothing waits for a load until an element is used.
template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Run {
  uint word[N * sizeof(T) / 4];

  METAL_FUNC void load(const T* from) { *this = *(const Run*)from; }
  METAL_FUNC void store(T* to) const { *(Run*)to = *this; }

  METAL_FUNC void set(thread const float* from) {
    UNROLL for (int i = 0; i < N * sizeof(T) / 4; ++i) {
      if constexpr (is_same_v<T, bfloat>) word[i] = bfloat_pair(from[2 * i], from[2 * i + 1]);
      else if constexpr (is_same_v<T, half>) word[i] = as_type<uint>(half2(from[2 * i], from[2 * i + 1]));
      else word[i] = as_type<uint>(from[i]);
    }
  }

  METAL_FUNC float at(int i) const {
    if constexpr (is_same_v<T, bfloat>) return bfloat_in(word[i / 2], i % 2);
    else if constexpr (is_same_v<T, half>) return as_type<half2>(word[i / 2])[i % 2];
    else return as_type<float>(word[i]);
  }

  static METAL_FUNC bool can_start_at(const T* data) { return size_t(data) % alignof(Run) == 0; }
};

template <int N, typename Pointer>
METAL_FUNC void read_aligned(thread float* to, Pointer from) {
  Run<decltype(detail::by_value(from[0])), N> run;
  run.load(&from[0]);
  UNROLL for (int i = 0; i < N; ++i) to[i] = run.at(i);
}

#else

template <typename T, int N>
struct Run {
  T element[N];

  template <typename Pointer>
  METAL_FUNC void load(Pointer from) thread {
    UNROLL for (int i = 0; i < N; ++i) element[i] = from[i];
  }

  METAL_FUNC void store(device T* to) const thread {
    UNROLL for (int i = 0; i < N; ++i) to[i] = element[i];
  }

  METAL_FUNC void set(thread const float* from) thread {
    UNROLL for (int i = 0; i < N; ++i) element[i] = T(from[i]);
  }

  METAL_FUNC float at(int i) const thread { return float(element[i]); }

  template <typename Pointer>
  static METAL_FUNC bool can_start_at(Pointer) { return true; }
};

template <int N, typename Pointer>
METAL_FUNC void read_aligned(thread float* to, Pointer from) {
  UNROLL for (int i = 0; i < N; ++i) to[i] = float(from[i]);
}

#endif

template <int N, typename T>
METAL_FUNC void write_aligned(device T* to, thread const float* from) {
  Run<T, N> run;
  run.set(from);
  run.store(to);
}
