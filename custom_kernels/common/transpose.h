// The CPU has one thread to a group, and takes the same sample of several rows in one vector. This gets them there:
// copy_transposed reads ROWS rows of COLUMNS values, and writes each column as a row.

#if MSL_LANES != 1 || defined(MSL_CHECK)
template <int ROWS, int COLUMNS, typename To, typename From>
METAL_FUNC void copy_transposed(To to, int to_pitch, From from, int from_pitch) {
  UNROLL for (int i = 0; i < ROWS; ++i)
    UNROLL for (int j = 0; j < COLUMNS; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
}
#else
#ifdef __AVX512F__
constant constexpr int WIDEST_VECTOR = 16;
#elif defined(__AVX__)
constant constexpr int WIDEST_VECTOR = 8;
#else
constant constexpr int WIDEST_VECTOR = 4;
#endif

template <int WIDTH>
struct Square {
  typedef float Row __attribute__((vector_size(4 * WIDTH), aligned(4)));
  Row rows[WIDTH];

  // Rows that lie SPAN apart trade their runs of SPAN values.
  template <int SPAN>
  METAL_FUNC void trade() {
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      if (i & SPAN) continue;
      const Row upper = rows[i], lower = rows[i + SPAN];
#ifdef __clang__
      UNROLL for (int j = 0; j < WIDTH; ++j) {
        rows[i][j] = j & SPAN ? lower[j - SPAN] : upper[j];
        rows[i + SPAN][j] = j & SPAN ? lower[j] : upper[j + SPAN];
      }
#else
      int __attribute__((vector_size(4 * WIDTH))) places = {};
      UNROLL for (int j = 0; j < WIDTH; ++j) places[j] = j & SPAN ? WIDTH + j - SPAN : j;
      rows[i] = __builtin_shuffle(upper, lower, places);
      rows[i + SPAN] = __builtin_shuffle(upper, lower, places + SPAN);
#endif
    }
    if constexpr (2 * SPAN < WIDTH) trade<2 * SPAN>();
  }
};

template <int ROWS, int COLUMNS>
METAL_FUNC void copy_transposed(thread float* to, long to_pitch, thread const float* from, long from_pitch) {
  constexpr int LEAST = ROWS < COLUMNS ? ROWS : COLUMNS;
  constexpr int WIDTH = LEAST >= WIDEST_VECTOR ? WIDEST_VECTOR : LEAST >= 8 ? 8 : LEAST >= 4 ? 4 : LEAST >= 2 ? 2 : 1;
  using Row = typename Square<WIDTH>::Row;
  _Pragma("GCC unroll 1") for (int down = 0; down < ROWS; down += WIDTH) {
    _Pragma("GCC unroll 1") for (int across = 0; across < COLUMNS; across += WIDTH) {
      // The last square overlaps the one before it.
      const int i = min(down, ROWS - WIDTH), j = min(across, COLUMNS - WIDTH);
      Square<WIDTH> square;
      UNROLL for (int k = 0; k < WIDTH; ++k) square.rows[k] = *(thread const Row*)(from + (i + k) * from_pitch + j);
      if constexpr (WIDTH > 1) square.template trade<1>();
      UNROLL for (int k = 0; k < WIDTH; ++k) *(thread Row*)(to + (j + k) * to_pitch + i) = square.rows[k];
    }
  }
}
#endif
