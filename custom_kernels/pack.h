// Neighbouring channels that one thread works on together: one on a GPU, whose lanes lie side by
// side, and a vector's worth on the CPU.

template <int WIDTH>
struct Pack {
  float part[WIDTH];
};

#define PACK_OF(expression)                                           \
  Pack<WIDTH> result;                                                 \
  GPU_UNROLL for (int i = 0; i < WIDTH; ++i) result.part[i] = expression; \
  return result

template <int WIDTH>
Pack<WIDTH> filled(float value) {
  PACK_OF(value);
}

template <int WIDTH>
Pack<WIDTH> operator+(Pack<WIDTH> x, Pack<WIDTH> y) {
  PACK_OF(x.part[i] + y.part[i]);
}

template <int WIDTH>
Pack<WIDTH> operator*(Pack<WIDTH> x, Pack<WIDTH> y) {
  PACK_OF(x.part[i] * y.part[i]);
}

template <int WIDTH>
Pack<WIDTH> operator*(float x, Pack<WIDTH> y) {
  PACK_OF(x * y.part[i]);
}

template <int WIDTH>
Pack<WIDTH> exponential(Pack<WIDTH> x) {
  PACK_OF(fast::exp(x.part[i]));
}

template <int WIDTH>
Pack<WIDTH> logistic(Pack<WIDTH> x) {
  PACK_OF(1.0f / (1.0f + fast::exp(-x.part[i])));
}

template <int WIDTH>
float total_of(Pack<WIDTH> x) {
  float total = 0.0f;
  SIMD_SUM_LOOP(total) for (int i = 0; i < WIDTH; ++i) total += x.part[i];
  return total;
}

// The first `count` parts come from memory, and the rest are zero.
template <int WIDTH, typename Pointer>
Pack<WIDTH> read_pack(Pointer data, int count, int stride = 1) {
  if (WIDTH > 1 && count >= WIDTH) {
    PACK_OF(float(data[i * stride]));
  }
  PACK_OF(i < count ? float(data[i * stride]) : 0.0f);
}

template <int WIDTH, typename T>
void write_pack(device T* data, Pack<WIDTH> x, int count, int stride = 1) {
  GPU_UNROLL for (int i = 0; i < WIDTH; ++i) {
    if (i < count) data[i * stride] = T(x.part[i]);
  }
}

// One thread's channels of a [batch, length, channels] array, from time `first` on. Outside the
// array it reads zeros and writes nothing.
template <int WIDTH>
struct Strip {
  size_t origin;
  int first, length, channels, channel;

  Strip(uint batch, int first_time, int times, int first_channel, int all_channels)
      : origin(size_t(batch) * times * all_channels + first_channel),
        first(first_time),
        length(times),
        channels(all_channels),
        channel(first_channel) {}

  int width() const {
    return channels - channel;
  }

  int width_at(int t) const {
    return first + t >= 0 && first + t < length ? width() : 0;
  }

  template <typename Pointer>
  Pointer place(Pointer data, int t) const {
    return data + origin + long(first) * channels + t * channels;
  }

  template <typename Pointer>
  Pack<WIDTH> read(Pointer data, int t) const {
    return read_pack<WIDTH>(place(data, t), width_at(t));
  }

  template <typename T>
  void write(device T* data, int t, Pack<WIDTH> x) const {
    write_pack(place(data, t), x, width_at(t));
  }
};
