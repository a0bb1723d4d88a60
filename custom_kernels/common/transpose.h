// The CPU has one thread to a group, and takes the same sample of several rows in one vector. This gets them there.
//   copy_transposed reads ROWS rows of COLUMNS values, and writes each column as a row.
//   split_pairs turns COUNT pairs into COUNT first values and then COUNT second ones; join_pairs undoes that.

#if MSL_LANES != 1 || defined(MSL_CHECK)
template <int ROWS, int COLUMNS, typename To, typename From>
METAL_FUNC void copy_transposed(To to, int to_pitch, From from, int from_pitch) {
  UNROLL for (int i = 0; i < ROWS; ++i)
    UNROLL for (int j = 0; j < COLUMNS; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
}

template <int COUNT, typename To, typename From>
METAL_FUNC void split_pairs(To to, From from) {
  copy_transposed<COUNT, 2>(to, COUNT, from, 2);
}

template <int COUNT, typename To, typename From>
METAL_FUNC void join_pairs(To to, From from) {
  copy_transposed<2, COUNT>(to, 2, from, COUNT);
}
#else
#ifdef __AVX512F__
constant constexpr int WIDEST_VECTOR = 16;
#elif defined(__AVX__)
constant constexpr int WIDEST_VECTOR = 8;
#else
constant constexpr int WIDEST_VECTOR = 4;
#endif

// The compilers would move these values one at a time, or gather them.
template <int WIDTH>
struct Shuffles {
  typedef float Row __attribute__((vector_size(4 * WIDTH), aligned(4)));
  static METAL_FUNC Row read(thread const float* from) { return *(thread const Row*)from; }
  static METAL_FUNC void write(thread float* to, Row row) { *(thread Row*)to = row; }

  // Value j of the result is value place(j) of the two rows laid end to end.
  template <typename Place>
  static METAL_FUNC Row picked(Row first, Row second, Place place) {
#ifdef __clang__
    Row result;
    UNROLL for (int j = 0; j < WIDTH; ++j) result[j] = place(j) < WIDTH ? first[place(j)] : second[place(j) - WIDTH];
    return result;
#else
    int __attribute__((vector_size(4 * WIDTH))) places = {};
    UNROLL for (int j = 0; j < WIDTH; ++j) places[j] = place(j);
    return __builtin_shuffle(first, second, places);
#endif
  }

  // Rows that lie SPAN apart trade their runs of SPAN values, then of twice as many, until all is transposed.
  template <int SPAN>
  static METAL_FUNC void trade(thread Row* rows) {
    if constexpr (SPAN < WIDTH) {
      UNROLL for (int i = 0; i < WIDTH; ++i) {
        if (i & SPAN) continue;
        const Row upper = rows[i], lower = rows[i + SPAN];
        rows[i] = picked(upper, lower, [](int j) { return j & SPAN ? WIDTH + j - SPAN : j; });
        rows[i + SPAN] = picked(upper, lower, [](int j) { return j & SPAN ? WIDTH + j : j + SPAN; });
      }
      trade<2 * SPAN>(rows);
    }
  }
};

template <int ROWS, int COLUMNS>
METAL_FUNC void copy_transposed(thread float* to, long to_pitch, thread const float* from, long from_pitch) {
  constexpr int LEAST = ROWS < COLUMNS ? ROWS : COLUMNS;
  constexpr int WIDTH = LEAST >= WIDEST_VECTOR ? WIDEST_VECTOR : LEAST >= 8 ? 8 : LEAST >= 4 ? 4 : LEAST >= 2 ? 2 : 1;
  using Square = Shuffles<WIDTH>;
  _Pragma("GCC unroll 1") for (int down = 0; down < ROWS; down += WIDTH) {
    _Pragma("GCC unroll 1") for (int across = 0; across < COLUMNS; across += WIDTH) {
      // The last square overlaps the one before it.
      const int i = min(down, ROWS - WIDTH), j = min(across, COLUMNS - WIDTH);
      typename Square::Row rows[WIDTH];
      UNROLL for (int k = 0; k < WIDTH; ++k) rows[k] = Square::read(from + (i + k) * from_pitch + j);
      Square::template trade<1>(rows);
      UNROLL for (int k = 0; k < WIDTH; ++k) Square::write(to + (j + k) * to_pitch + i, rows[k]);
    }
  }
}

template <int COUNT>
METAL_FUNC void split_pairs(thread float* to, thread const float* from) {
  using Two = Shuffles<WIDEST_VECTOR>;
  UNROLL for (int i = 0; i < COUNT; i += WIDEST_VECTOR) {
    const auto first = Two::read(from + 2 * i), second = Two::read(from + 2 * i + WIDEST_VECTOR);
    Two::write(to + i, Two::picked(first, second, [](int j) { return 2 * j; }));
    Two::write(to + COUNT + i, Two::picked(first, second, [](int j) { return 2 * j + 1; }));
  }
}

template <int COUNT>
METAL_FUNC void join_pairs(thread float* to, thread const float* from) {
  using Two = Shuffles<WIDEST_VECTOR>;
  UNROLL for (int i = 0; i < COUNT; i += WIDEST_VECTOR) {
    const auto first = Two::read(from + i), second = Two::read(from + COUNT + i);
    Two::write(to + 2 * i, Two::picked(first, second, [](int j) { return j / 2 + j % 2 * WIDEST_VECTOR; }));
    Two::write(to + 2 * i + WIDEST_VECTOR,
               Two::picked(first, second, [](int j) { return (j + WIDEST_VECTOR) / 2 + j % 2 * WIDEST_VECTOR; }));
  }
}
#endif
