// What the Mamba-1 scan kernels share. A thread holds STEPS tokens of its channels in registers and
// takes the N states one after another, so N costs no registers.
// Groups: (block of channels, chunk, batch).

template <int WIDTH, int STEPS>
struct SelectiveChunk {
  Strip<WIDTH> tokens;
  uint batch;
  int index, chunks, size;

  SelectiveChunk(uint3 id, int channel, int length, int channels, int state_size) thread
      : tokens(id.z, id.y * STEPS, length, channel, channels),
        batch(id.z),
        index(id.y),
        chunks((length + STEPS - 1) / STEPS),
        size(state_size) {}

  // b[t, n] or c[t, n].
  template <typename Pointer>
  float mixer(Pointer data, int t, int n) const thread {
    const auto mine = data + (size_t(batch) * tokens.length + tokens.first) * size + n;
    return tokens.first + t < tokens.length ? mine[t * size] : 0.0f;
  }

  template <typename Pointer>
  Pack<WIDTH> rate(Pointer a, int n) const thread {
    return read_pack<WIDTH>(a + tokens.channel * size + n, tokens.width(), size);
  }

  // State n's place in a [batch, channels, N] array.
  size_t in_state(int n) const thread {
    return (size_t(batch) * tokens.channels + tokens.channel) * size + n;
  }

  // State n's place in a [batch, chunks, N, channels] array.
  size_t in_chunk(int chunk, int n) const thread {
    return ((size_t(batch) * chunks + chunk) * size + n) * tokens.channels + tokens.channel;
  }

  bool is_first(bool reverse) const thread {
    return index == (reverse ? chunks - 1 : 0);
  }

  template <typename Pointer>
  Pack<WIDTH> read_state(Pointer state, int n) const thread {
    return read_pack<WIDTH>(state + in_state(n), tokens.width(), size);
  }

  void write_state(device float* state, int n, Pack<WIDTH> value) const thread {
    write_pack(state + in_state(n), value, tokens.width(), size);
  }

  // What enters this chunk: `initial`, or what the chunk before it ended with.
  template <typename Initial, typename Ends>
  Pack<WIDTH> entering(Initial initial, Ends ends, int n, bool reverse) const thread {
    if (is_first(reverse)) return read_state(initial, n);
    return read_pack<WIDTH>(ends + in_chunk(reverse ? index + 1 : index - 1, n), tokens.width());
  }
};

// Adds each of the COUNT values over the SIMD group, in COUNT shuffles where simd_sum would take
// five times as many. Lane l is left with the totals l, l + LANES, ... in values[0], values[1], ...
template <int LANES, int COUNT>
void scatter_totals(thread float (&values)[COUNT], uint lane) {
  static_assert(LANES == 1 || LANES == COUNT, "a value per lane");
  GPU_UNROLL for (int kept = LANES / 2; kept > 0; kept /= 2) {
    const bool upper = lane & kept;
    GPU_UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      if (i < kept) {
        const float low = values[i], high = values[i + kept];
        values[i] = (upper ? high : low) + simd_shuffle_xor(upper ? low : high, kept);
      }
    }
  }
}
