// What the causal convolution and its gradient share. Groups: (block of channels, run of time, batch).

template <int WIDTH, int TAPS>
struct CausalFilter {
  Pack<WIDTH> taps[TAPS], offset;
  // The state followed by the input is one sequence; both strips start at its index `first`, and
  // each reads zero where the other has the entry.
  Strip<WIDTH> past, present;

  template <typename Weight, typename Bias>
  CausalFilter(Weight weight, Bias bias, uint batch, int first, int length, int channel, int channels) thread
      : past(batch, first, TAPS - 1, channel, channels),
        present(batch, first - (TAPS - 1), length, channel, channels) {
    GPU_UNROLL for (int k = 0; k < TAPS; ++k) {
      taps[k] = read_pack<WIDTH>(weight + channel * TAPS + k, past.width(), TAPS);
    }
    offset = read_pack<WIDTH>(bias + channel, past.width());
  }

  template <typename State, typename Input>
  Pack<WIDTH> read(State state, Input x, int t) const thread {
    return past.read(state, t) + present.read(x, t);
  }

  Pack<WIDTH> apply(thread const Pack<WIDTH>* window) const thread {
    Pack<WIDTH> sum = offset;
    GPU_UNROLL for (int k = 0; k < TAPS; ++k) sum = sum + taps[k] * window[k];
    return sum;
  }
};
