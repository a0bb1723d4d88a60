// A 64 x 64 block of a float32 matrix product, held in the registers of one threadgroup.

#define TILE 64
#define TILE_DEPTH 16  // terms of the sum that are staged in threadgroup memory at a time
#define TILE_PITCH 68  // the padding keeps transposing stores off each other's banks
#define TILE_PANELS (2 * TILE_DEPTH * TILE_PITCH)

// A loop over a thread's share of a tile: a few registers on a GPU, but on the CPU thousands of
// elements, which take seconds to compile and do not vectorise once unrolled.
#if defined(__METAL_VERSION__) || defined(__CUDA_ARCH__)
#define TILE_LOOP GPU_UNROLL
#else
#define TILE_LOOP _Pragma("GCC unroll 1")
#endif

// A strided matrix that reads as zero past its edges. ROW_MAJOR says which way memory is contiguous.
template <typename Pointer, bool ROW_MAJOR>
struct View {
  Pointer data;
  int row_step, column_step, rows, columns;

  float at(int row, int column) const thread {
    return row < rows && column < columns ? float(data[row * row_step + column * column_step]) : 0.0f;
  }

  View from(int row, int column) const thread {
    return {data + (row * row_step + column * column_step), row_step, column_step, rows - row, columns - column};
  }

  View<Pointer, !ROW_MAJOR> transposed() const thread {
    return {data, column_step, row_step, columns, rows};
  }
};

template <typename Pointer>
View<Pointer, true> row_major(Pointer data, int rows, int columns) {
  return {data, columns, 1, rows, columns};
}

inline int tiles_in(int size) {
  return (size + TILE - 1) / TILE;
}

// A thread's four neighbouring panel slots are one vector load. Holding indices 16 apart in them
// lets neighbouring threads write neighbouring results. The map permutes bits, so it is additive.
template <int THREADS>
int index_in_slot(int slot) {
  return THREADS == 1 ? slot : slot % 4 * 16 + slot / 4;
}

// One thread's share of TILE rows by TILE_DEPTH columns, on their way to threadgroup memory.
template <int THREADS, bool ROW_MAJOR>
struct Slab {
  enum {
    SLOT_THREADS = THREADS == 1 ? 1 : ROW_MAJOR ? THREADS / 8 : TILE,
    TERM_THREADS = THREADS / SLOT_THREADS,
    SLOTS = TILE / SLOT_THREADS,
    TERMS = TILE_DEPTH / TERM_THREADS,
  };
  int slot, term;
  float value[TERMS][SLOTS];

  Slab(uint worker) thread
      : slot(ROW_MAJOR ? worker / TERM_THREADS : worker % SLOT_THREADS),
        term(ROW_MAJOR ? worker % TERM_THREADS : worker / SLOT_THREADS) {}

  template <typename Pointer>
  void fetch(View<Pointer, ROW_MAJOR> source, int first_term) thread {
    const auto mine = source.from(index_in_slot<THREADS>(slot), first_term + term);
    TILE_LOOP for (int k = 0; k < TERMS; ++k) {
      if (THREADS == 1) {
        // The CPU copies whole vectors, once the check at the edge is out of its loop.
        const auto line = mine.from(0, k);
        const long count = line.columns > 0 ? min(line.rows, TILE) : 0;
        for (int i = 0; i < SLOTS; ++i) value[k][i] = 0.0f;
        for (long i = 0; i < count; ++i) value[k][i] = float(line.data[i * line.row_step]);
      } else {
        TILE_LOOP for (int i = 0; i < SLOTS; ++i) {
          value[k][i] = mine.at(index_in_slot<THREADS>(i * SLOT_THREADS), k * TERM_THREADS);
        }
      }
    }
  }

  template <typename Weight>
  void stage(threadgroup float* panel, int first_term, Weight weight) const thread {
    const int first_row = index_in_slot<THREADS>(slot);
    TILE_LOOP for (int k = 0; k < TERMS; ++k) {
      const int column = term + k * TERM_THREADS;
      threadgroup float* line = panel + column * TILE_PITCH + slot;
      TILE_LOOP for (int i = 0; i < SLOTS; ++i) {
        const int row = first_row + index_in_slot<THREADS>(i * SLOT_THREADS);
        line[i * SLOT_THREADS] = weight.apply(value[k][i], row, first_term + column);
      }
    }
  }
};

struct Unweighted {
  float apply(float value, int, int) const thread {
    return value;
  }
};

template <bool BY_ROW>
struct Weighted {
  threadgroup const float* weights;

  float apply(float value, int row, int column) const thread {
    return value * weights[BY_ROW ? row : column];
  }
};

// Each thread owns ROWS x COLUMNS elements; value[r][c] is the one at (row(r), column(c)).
template <int THREADS>
struct Tile {
  enum {
    COLUMNS = THREADS == 1 ? TILE : 4,
    ROWS = TILE * TILE / THREADS / COLUMNS,
    ROW_THREADS = TILE / COLUMNS,
    // A CPU thread owns the whole tile, and works through it in patches that fit its registers.
    PATCH_ROWS = THREADS == 1 ? 4 : ROWS,
    PATCH_COLUMNS = THREADS == 1 ? 16 : COLUMNS,
  };
  uint worker;
  int row_slot, column_slot;
  float value[ROWS][COLUMNS];

  Tile(uint index) thread
      : worker(index), row_slot(index / ROW_THREADS * ROWS), column_slot(index % ROW_THREADS * COLUMNS), value{} {}

  int row(int r) const thread {
    return index_in_slot<THREADS>(row_slot) + index_in_slot<THREADS>(r);
  }

  int column(int c) const thread {
    return index_in_slot<THREADS>(column_slot) + index_in_slot<THREADS>(c);
  }

  template <typename Source>
  void read(Source source) thread {
    TILE_LOOP for (int r = 0; r < ROWS; ++r) {
      TILE_LOOP for (int c = 0; c < COLUMNS; ++c) value[r][c] = source.at(row(r), column(c));
    }
  }

  template <typename T, bool ROW_MAJOR>
  void write(View<device T*, ROW_MAJOR> target) const thread {
    TILE_LOOP for (int r = 0; r < ROWS; ++r) {
      TILE_LOOP for (int c = 0; c < COLUMNS; ++c) {
        if (row(r) < target.rows && column(c) < target.columns) {
          target.data[row(r) * target.row_step + column(c) * target.column_step] = T(value[r][c]);
        }
      }
    }
  }

  // The total of `part` over the threads that share this thread's rows.
  float row_total(float part) const thread {
    TILE_LOOP for (int offset = 1; offset < ROW_THREADS; offset *= 2) part += simd_shuffle_xor(part, offset);
    return part;
  }

  // Adds weight(left) * right^T. The whole group calls this together; it begins with a barrier.
  template <typename Left, bool LEFT_MAJOR, typename Right, bool RIGHT_MAJOR, typename Weight>
  void add_product(
      threadgroup float* panels, View<Left, LEFT_MAJOR> left, View<Right, RIGHT_MAJOR> right, Weight weight) thread {
    threadgroup float* right_panel = panels + TILE_PANELS / 2;
    Slab<THREADS, LEFT_MAJOR> left_slab(worker);
    Slab<THREADS, RIGHT_MAJOR> right_slab(worker);
    left_slab.fetch(left, 0);
    right_slab.fetch(right, 0);
    for (int term = 0; term < left.columns; term += TILE_DEPTH) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      left_slab.stage(panels, term, weight);
      right_slab.stage(right_panel, term, Unweighted{});
      threadgroup_barrier(mem_flags::mem_threadgroup);
      // The next slabs travel while these are multiplied.
      left_slab.fetch(left, term + TILE_DEPTH);
      right_slab.fetch(right, term + TILE_DEPTH);
      for (int r = 0; r < ROWS; r += PATCH_ROWS) {
        for (int c = 0; c < COLUMNS; c += PATCH_COLUMNS) add_patch(panels, right_panel, r, c);
      }
    }
  }

  void add_patch(threadgroup const float* left, threadgroup const float* right, int r0, int c0) thread {
    left += row_slot + r0;
    right += column_slot + c0;
    float sum[PATCH_ROWS][PATCH_COLUMNS];
    UNROLL for (int r = 0; r < PATCH_ROWS; ++r) {
      UNROLL for (int c = 0; c < PATCH_COLUMNS; ++c) sum[r][c] = value[r0 + r][c0 + c];
    }
    TILE_LOOP for (int k = 0; k < TILE_DEPTH; ++k) {
      UNROLL for (int r = 0; r < PATCH_ROWS; ++r) {
        const float factor = (left + k * TILE_PITCH)[r];
        UNROLL for (int c = 0; c < PATCH_COLUMNS; ++c) {
          sum[r][c] += factor * (right + k * TILE_PITCH)[c];
        }
      }
    }
    UNROLL for (int r = 0; r < PATCH_ROWS; ++r) {
      UNROLL for (int c = 0; c < PATCH_COLUMNS; ++c) value[r0 + r][c0 + c] = sum[r][c];
    }
  }
};
