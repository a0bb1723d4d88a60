// What Python, a kernel built for the host and the scheduler hand to each other.
#pragma once

#include "place.h"

#define MSL_EXPORT extern "C" __attribute__((visibility("default")))

namespace msl::detail {

enum Access { READ, WRITE, ATOMIC };
enum Fence { FENCE_DEVICE = 1, FENCE_THREADGROUP = 2 };

// Mirrored by `_Launch` in mlxbridge/msl/host.py.
struct Launch {
  Triple grid, size;
  unsigned long long next, count, batch;  // workers claim `batch` threadgroups at a time, up to `count`
  void* const* arguments;                 // one address per kernel parameter

  bool claim(unsigned long long& first, unsigned long long& last) {
    first = __atomic_fetch_add(&next, batch, __ATOMIC_RELAXED);
    last = first + batch < count ? first + batch : count;
    return first < count;
  }
};

// What a kernel may ask of the scheduler.
struct Services {
  void (*barrier)(int fences, int line);
  void (*simd_barrier)(int fences, int line);
  unsigned (*exchange)(const void* mine, void* all, int bytes, int line, unsigned* lane);
  unsigned (*lane_index)();
  void (*enter)(bool taken);
  void (*leave)();
  void* (*threadgroup_memory)(int id, unsigned long bytes, const char* name);
  void (*access)(const void* address, unsigned long bytes, Access kind);
  void (*fail)(const char* message, int line);
};

}  // namespace msl::detail
