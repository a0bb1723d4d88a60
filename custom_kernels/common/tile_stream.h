#include "common/tile.h"
// Records of tiles that a threadgroup reads one after another. Apple's GPUs and the CPU read them where they
// lie. Tensor cores would mostly wait, so there the group copies the next few into STAGES of shared memory:
//
//   start_streams<THREADS>(steps, worker, streams...);
//   for each step: advance_streams<THREADS>(step, steps, worker, streams...); use stream.record(step);

#define MOST_STAGES 4
#define LOOK_AHEAD 4  // steps by which a prefetch comes before the read

// How many stages of `bytes` fit beside `reserved` bytes of other threadgroup memory; 0 to use none.
constexpr int stages_for(int bytes, int reserved) {
#ifdef TILE_BY_MMA
  const int fit = (48 * 1024 - reserved) / bytes;
  return fit < 2 ? 0 : fit < MOST_STAGES ? fit : MOST_STAGES;
#else
  return 0;
#endif
}

// Asks for memory that will be read a few steps from now.
template <typename Pointer>
METAL_FUNC void prefetch(Pointer data) {
#ifdef TILE_BY_MMA
  asm volatile("prefetch.global.L2 [%0];" : : "l"(data));
#endif
}

// Records of COUNT elements, STRIDE apart. NAME tells a kernel's streams apart.
template <typename T, int COUNT, int STRIDE, int STAGES, char NAME>
struct Stream {
  const device T* first;

#ifndef TILE_BY_MMA
  METAL_FUNC const device T* record(int step) const thread {
    return first + long(step) * STRIDE;
  }
#else
  enum { DEPTH = STAGES, PIECE = 16 / sizeof(T), LINE = 8 * PIECE };
  const T* next_piece;  // this thread's first, of the record to request next

  static METAL_FUNC Staged<T> stage(uint step) {
    __shared__ __align__(128) T stages[COUNT ? STAGES * COUNT : 1];
    uint address = __cvta_generic_to_shared(stages) + step % STAGES * uint(COUNT * sizeof(T));
    // Knowing the low bits, the compiler would compute each address instead of using constant offsets.
    asm("" : "+r"(address));
    return {address};
  }

  METAL_FUNC auto record(int step) const {
    if constexpr (STAGES > 0) return stage(step);
    else return first + long(step) * STRIDE;
  }

  template <int THREADS>
  METAL_FUNC void request(int step, uint worker) {
    if constexpr (STAGES > 0) {
      const Staged<T> target = stage(step) + PIECE * worker;
      UNROLL for (int i = 0; i < COUNT; i += PIECE * THREADS) {
        const bool wanted = i + PIECE * THREADS <= COUNT || i + PIECE * worker < COUNT;
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                     : : "r"((target + i).address), "l"(next_piece + i), "r"(int(wanted)));
      }
      next_piece += STRIDE;
    }
  }

  template <int THREADS>
  METAL_FUNC void prefetch_record(int step, uint worker) const {
    UNROLL for (int i = 0; i < COUNT; i += LINE * THREADS) {
      if (i + LINE * worker < COUNT) prefetch(first + long(step) * STRIDE + LINE * worker + i);
    }
  }
#endif
};

#ifdef TILE_BY_MMA

template <int THREADS, typename... Streams>
METAL_FUNC void request_records(int step, int steps, uint worker, Streams&... streams) {
  if (step < steps) (streams.template request<THREADS>(step, worker), ...);
  asm volatile("cp.async.commit_group;");
}

template <int THREADS, typename... Streams>
METAL_FUNC void start_streams(int steps, uint worker, Streams&... streams) {
  constexpr int STAGES = (int(Streams::DEPTH) | ...);
  ((streams.next_piece = streams.first + Streams::PIECE * worker), ...);
  UNROLL for (int step = 0; step < STAGES - 1; ++step) request_records<THREADS>(step, steps, worker, streams...);
}

template <int THREADS, typename... Streams>
METAL_FUNC void advance_streams(int step, int steps, uint worker, Streams&... streams) {
  constexpr int STAGES = (int(Streams::DEPTH) | ...);
  if constexpr (STAGES > 0) {
    asm volatile("cp.async.wait_group %0;" : : "n"(STAGES - 2) : "memory");
    __syncthreads();
    request_records<THREADS>(step + STAGES - 1, steps, worker, streams...);
  }
  // Too few stages to hide the wait for memory may still hide that for the cache.
  if (STAGES < 3 && step + LOOK_AHEAD < steps) {
    (streams.template prefetch_record<THREADS>(step + LOOK_AHEAD, worker), ...);
  }
}

#else

template <int THREADS, typename... Streams>
METAL_FUNC void start_streams(int, uint, Streams...) {}

template <int THREADS, typename... Streams>
METAL_FUNC void advance_streams(int, int, uint, Streams...) {}

#endif
