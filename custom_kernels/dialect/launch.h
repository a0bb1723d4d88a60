// What a kernel built for the host, its node in MLX's graph and the scheduler hand to each other.
#pragma once

#include "place.h"

#define MSL_EXPORT extern "C" __attribute__((visibility("default")))

namespace msl::detail {

enum Access { READ, WRITE, ATOMIC };
enum Fence { FENCE_DEVICE = 1, FENCE_THREADGROUP = 2 };

// The memory that one parameter of the kernel may reach.
struct Buffer {
  const char* name;
  char* data;
  unsigned long bytes, element_bytes;
  bool writable;
};

struct Launch {
  Triple grid, size;
  unsigned long long next, count, batch;  // workers claim `batch` threadgroups at a time, up to `count`
  void* const* arguments;                 // an address for each parameter,
  const Buffer* buffers;                  // which lies inside its buffer if strides are negative
  int parameters;

  bool claim(unsigned long long& first, unsigned long long& last) {
    first = __atomic_fetch_add(&next, batch, __ATOMIC_RELAXED);
    last = first + batch < count ? first + batch : count;
    return first < count;
  }
};

struct Fault {
  int line;           // of the kernel's text, or 0
  char message[512];  // empty while all is well
};

// Every kernel's library exports one as `msl_run`. It runs threadgroups until none is left to claim.
using Run = void(Launch*, Fault*);

// How the scheduler enters a kernel: through one of these.
struct Entries {
  void (*thread)(void* const* arguments, const Place* place);
  void (*group)(void* const* arguments, const Place* place);  // runs a whole group, without fibers
  bool strict;                                                // every access is to be checked
};

// What a kernel may ask of the scheduler.
struct Services {
  void (*run)(Launch*, Fault*, Entries);
  void (*barrier)(int fences, int line);
  void (*simd_barrier)(int fences, int line);
  unsigned (*exchange)(const void* mine, void* all, int bytes, int line, unsigned* lane);
  unsigned (*lane_index)();
  void (*enter)(bool taken);
  void (*leave)();
  void* (*threadgroup_memory)(int id, unsigned long bytes, const char* name);
  void (*access)(const void* address, unsigned long bytes, Access kind);
  void* (*declare_unset)(void* address, unsigned long bytes, int number, const char* name, int line);
  void (*print)(const char* format, ...);
  void (*fail)(const char* message, int line);
};

}  // namespace msl::detail
