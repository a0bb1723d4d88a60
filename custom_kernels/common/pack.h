// Neighbouring channels that one thread works on together: one on a GPU, whose lanes lie side by
// side, and a vector's worth on the CPU.

#define PACK_OF(expression)                                           \
  Pack<WIDTH> result;                                                 \
  UNROLL for (int i = 0; i < WIDTH; ++i) result.part[i] = expression; \
  return result

#if defined(__METAL_VERSION__) || defined(__CUDA_ARCH__) || defined(MSL_STRICT) || defined(MSL_CHECK)
#define PACK_PARTS(name) float name[WIDTH]
#define PACK_OPERATION(x, op, y) PACK_OF(x.part[i] op y.part[i])
#define PACK_FUNCTION METAL_FUNC
#else
// The CPU's compilers take an array apart but keep a vector whole. They only vectorise a long function
// of each part while it is a loop, in a function of its own.
#define PACK_PARTS(name)                                        \
  typedef float Vector __attribute__((vector_size(4 * WIDTH))); \
  Vector name
#define PACK_OPERATION(x, op, y) return {x.part op y.part}
#define PACK_FUNCTION __attribute__((noinline))
#endif

template <int WIDTH>
struct Pack {
  PACK_PARTS(part);
};

template <int WIDTH>
METAL_FUNC Pack<WIDTH> filled(float value) {
  PACK_OF(value);
}

template <int WIDTH>
METAL_FUNC Pack<WIDTH> operator+(Pack<WIDTH> x, Pack<WIDTH> y) {
  PACK_OPERATION(x, +, y);
}

template <int WIDTH>
METAL_FUNC Pack<WIDTH> operator*(Pack<WIDTH> x, Pack<WIDTH> y) {
  PACK_OPERATION(x, *, y);
}

template <int WIDTH>
METAL_FUNC Pack<WIDTH> operator/(Pack<WIDTH> x, Pack<WIDTH> y) {
  PACK_OPERATION(x, /, y);
}

template <int WIDTH>
METAL_FUNC Pack<WIDTH> operator*(float x, Pack<WIDTH> y) {
  return filled<WIDTH>(x) * y;
}

template <int WIDTH>
PACK_FUNCTION Pack<WIDTH> exponential(Pack<WIDTH> x) {
  Pack<WIDTH> result;
  thread const float* from = (thread const float*)&x;
  thread float* to = (thread float*)&result;
  SIMD_LOOP for (int i = 0; i < WIDTH; ++i) to[i] = fast::exp(from[i]);
  return result;
}

template <int WIDTH>
METAL_FUNC Pack<WIDTH> logistic(Pack<WIDTH> x) {
  const Pack<WIDTH> one = filled<WIDTH>(1.0f);
  return one / (one + exponential(-1.0f * x));
}

template <int WIDTH>
METAL_FUNC float total_of(Pack<WIDTH> x) {
  float total = 0.0f;
  SIMD_SUM_LOOP(total) for (int i = 0; i < WIDTH; ++i) total += x.part[i];
  return total;
}

// The first `count` parts come from memory, and the rest are zero.
template <int WIDTH, typename Pointer>
METAL_FUNC Pack<WIDTH> read_pack(Pointer data, int count, int stride = 1) {
  if (WIDTH > 1 && count >= WIDTH) {
    PACK_OF(float(data[i * stride]));
  }
  PACK_OF(i < count ? float(data[i * stride]) : 0.0f);
}

template <int WIDTH, typename T>
METAL_FUNC void write_pack(device T* data, Pack<WIDTH> x, int count, int stride = 1) {
  if (count >= WIDTH) {
    UNROLL for (int i = 0; i < WIDTH; ++i) data[i * stride] = T(x.part[i]);
  } else {
    for (int i = 0; i + 1 < WIDTH && i < count; ++i) data[i * stride] = T(x.part[i]);
  }
}

// One thread's channels of a [batch, length, channels] array, from time `first` on. Outside the
// array it reads zeros and writes nothing.
template <int WIDTH>
struct Strip {
  size_t origin;
  int first, length, channels, channel;

  Strip(uint batch, int first_time, int times, int first_channel, int all_channels) thread
      : origin(size_t(batch) * times * all_channels + first_channel),
        first(first_time),
        length(times),
        channels(all_channels),
        channel(first_channel) {}

  int width() const thread {
    return channels - channel;
  }

  int width_at(int t) const thread {
    return first + t >= 0 && first + t < length ? width() : 0;
  }

  template <typename Pointer>
  Pointer place(Pointer data, int t) const thread {
    return data + origin + (long(first) + t) * channels;
  }

  template <typename Pointer>
  METAL_FUNC Pack<WIDTH> read(Pointer data, int t) const thread {
    return read_pack<WIDTH>(place(data, t), width_at(t));
  }

  template <typename T>
  METAL_FUNC void write(device T* data, int t, Pack<WIDTH> x) const thread {
    write_pack(place(data, t), x, width_at(t));
  }
};
