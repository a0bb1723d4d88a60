// What the Mamba-2 scan kernels share. They cut time into chunks: inside one, the scan is a masked
// matrix product, and only a state per chunk passes between them.
//
// The gradient is the same scan run from the last token to the first (REVERSE), with b and c
// exchanged. A "position" counts a chunk's tokens in the direction of travel.

#define CHUNK 128

inline int chunks_in(int length) {
  return (length + CHUNK - 1) / CHUNK;
}

// One head's state as [N, P], whichever way round the caller stores it.
template <bool SWAPPED, typename Pointer>
View<Pointer, !SWAPPED> stored(Pointer state, int size, int width) {
  return {state, SWAPPED ? 1 : width, SWAPPED ? size : 1, size, width};
}

template <bool REVERSE>
struct Chunk {
  size_t origin;  // the token at position 0, counted over the whole batch
  int count;

  Chunk(uint batch, int index, int length) thread {
    count = min(CHUNK, length - index * CHUNK);
    origin = size_t(batch) * length + index * CHUNK + (REVERSE ? count - 1 : 0);
  }

  // Positions by `width`, of one part (head or group) of a [batch, length, parts, width] array.
  template <typename Pointer>
  View<Pointer, true> of(Pointer data, int part, int parts, int width) const thread {
    return {data + (origin * parts + part) * width, (REVERSE ? -parts : parts) * width, 1, count, width};
  }

  // Later by earlier positions, of a [CHUNK, CHUNK] matrix that holds later by earlier tokens.
  template <typename Pointer>
  View<Pointer, !REVERSE> pairs(Pointer data) const thread {
    if (REVERSE) return {data + (count - 1) * (CHUNK + 1), -1, -CHUNK, count, count};
    return {data, CHUNK, 1, count, count};
  }
};

#define DECAYS_SIZE (3 * CHUNK + 2)

// One head's running sums of a * dt over a chunk, in threadgroup memory. The sums reach thousands
// while their differences must be right to 1e-7, so each is an exact coarse part plus a fine one.
template <bool REVERSE>
struct Decays {
  threadgroup float* coarse;
  threadgroup float* fine;
  threadgroup float* dt;

  Decays(threadgroup float* memory) thread : coarse(memory), fine(memory + CHUNK + 1), dt(memory + 2 * CHUNK + 2) {}

  // The whole group calls this together.
  template <int LANES, typename Steps>
  void measure(Steps steps, float a, uint worker) const thread {
    enum { RUN = CHUNK / LANES };
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (worker < LANES) {
      float coarse_run[RUN], fine_run[RUN], coarse_sum = 0.0f, fine_sum = 0.0f;
      GPU_UNROLL for (int i = 0; i < RUN; ++i) {
        const float size = steps.at(worker * RUN + i, 0);
        dt[worker * RUN + i] = size;
        // Past -128 a step forgets everything anyway, and the bound keeps the coarse sums exact.
        const float exponent = a * size < -128.0f ? -128.0f : a * size;
        const float rounded = rint(exponent * 256.0f) * (1.0f / 256.0f);
        coarse_run[i] = coarse_sum += rounded;
        fine_run[i] = fine_sum += exponent - rounded;
      }
      const float coarse_before = simd_prefix_exclusive_sum(coarse_sum);
      const float fine_before = simd_prefix_exclusive_sum(fine_sum);
      GPU_UNROLL for (int i = 0; i < RUN; ++i) {
        coarse[worker * RUN + i + 1] = coarse_before + coarse_run[i];
        fine[worker * RUN + i + 1] = fine_before + fine_run[i];
      }
      if (worker == 0) coarse[0] = fine[0] = 0.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  float span(int from, int to) const thread {
    return fast::exp((coarse[to] - coarse[from]) + (fine[to] - fine[from]));
  }

  // Going forwards, a token's own decay comes before its input; going backwards, after.
  int mark(int position) const thread {
    return REVERSE ? position : position + 1;
  }

  float since_start(int position) const thread {
    return span(0, mark(position));
  }

  // dt scales what enters the forward scan, and what leaves the reverse one.
  float input_scale(int position) const thread {
    return REVERSE ? 1.0f : dt[position];
  }

  float output_scale(int position) const thread {
    return REVERSE ? dt[position] : 1.0f;
  }

  float until_end(int position) const thread {
    return input_scale(position) * span(mark(position), CHUNK);
  }

  float between(int earlier, int later) const thread {
    return input_scale(earlier) * span(mark(earlier), mark(later));
  }
};

// Weights a tile of scores, whose first row is position `first`, by the decay between each pair of
// positions. A position's own score and those of later ones are dropped.
template <bool REVERSE>
struct EarlierOnly {
  Decays<REVERSE> decays;
  int first;

  float apply(float score, int row, int column) const thread {
    const float decayed = score * decays.between(column, first + row);
    return column < first + row ? decayed : 0.0f;
  }
};

// Drops the scores of later positions, which are never written.
struct NotLater {
  int first;

  float apply(float score, int row, int column) const thread {
    return column <= first + row ? score : 0.0f;
  }
};

// The gradients of b and c are sums over a group's heads. Threadgroups take a team of heads each.
struct Team {
  int group, first_head, end_head;

  Team(int index, int teams, int heads, int groups) thread {
    const int per_group = teams / groups, group_heads = heads / groups, place = index % per_group;
    group = index / per_group;
    first_head = group * group_heads + place * group_heads / per_group;
    end_head = group * group_heads + (place + 1) * group_heads / per_group;
  }
};
