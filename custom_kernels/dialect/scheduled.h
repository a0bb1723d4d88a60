// MSL's primitives on the host with Metal's real geometry: threads are fibers that host/scheduler.h runs.
// MSL_STRICT builds are instrumented by the compiler's sanitizers, whose hooks are defined here.
#pragma once

#include "host_math.h"
#include "launch.h"

#define MSL_LANES 32
#define MSL_UNWATCHED __attribute__((no_sanitize("thread")))
#define MSL_THREADGROUP_VARIABLE(name, type) \
  type& name = *(type*)::msl::detail::services->threadgroup_memory(__COUNTER__, sizeof(type), #name)
#define MSL_PRINT ::msl::detail::services->print
#define MSL_UNSET(name, storage, number) auto& name = ::msl::detail::declare_unset(storage, number, #name, __LINE__)
#define MSL_BRANCH(...) ::msl::detail::Branch msl_branch_{bool(__VA_ARGS__)}
#define MSL_SCOPE ::msl::detail::Branch msl_scope_{true}
#define MSL_LOOP for (::msl::detail::Branch msl_loop_{true}; msl_loop_.taken; msl_loop_.taken = false)

namespace msl::detail {

static const Services* services;

MSL_INLINE unsigned lane_index() { return services->lane_index(); }
MSL_INLINE void require(bool holds, const char* otherwise, int line) { if (!holds) services->fail(otherwise, line); }
MSL_INLINE void barrier(int fences, int line) { services->barrier(fences, line); }
MSL_INLINE void simd_barrier(int fences, int line) { services->simd_barrier(fences, line); }

// Returns the variable by way of the scheduler, since compilers leave accesses to what they know is local unwatched.
template <class T>
MSL_INLINE T& declare_unset(T& variable, int number, const char* name, int line) {
  if constexpr (!__is_trivially_constructible(T) || __is_empty(T)) return variable;
  else return *(T*)services->declare_unset((void*)&variable, sizeof(T), number, name, line);
}

// Spans a branch or loop that holds SIMD functions. Lanes that part ways in it meet again at its end.
struct Branch {
  bool taken;

  explicit Branch(bool taken) : taken(taken) { services->enter(taken); }
  ~Branch() { services->leave(); }
  explicit operator bool() const { return taken; }
};

template <class T>
struct Lanes {
  T all[32];
  unsigned active, lane;

  Lanes(T value, int line) { active = services->exchange(&value, all, sizeof(T), line, &lane); }
  MSL_UNWATCHED T operator[](unsigned from) const { return all[from % 32]; }
  T across(unsigned mask) const { return (*this)[lane ^ mask]; }
};

#ifdef MSL_STRICT
MSL_UNWATCHED __attribute__((noinline)) inline unsigned compare_and_swap(unsigned* word, unsigned expected,
                                                                         unsigned desired) {
  services->access(word, sizeof(*word), ATOMIC);
  const unsigned held = *word;
  if (held == expected) *word = desired;
  return held;
}
#else
MSL_INLINE unsigned compare_and_swap(unsigned* word, unsigned expected, unsigned desired) {
  return __sync_val_compare_and_swap(word, expected, desired);
}
#endif

struct SourceLocation {
  const char* file;
  unsigned line, column;
};

}  // namespace msl::detail

#define MSL_HOOK extern "C" MSL_UNWATCHED __attribute__((visibility("hidden"), noinline, used))

MSL_EXPORT MSL_UNWATCHED void msl_connect(const msl::detail::Services* services) { msl::detail::services = services; }

#ifdef MSL_STRICT
#define MSL_IS_STRICT true
#else
#define MSL_IS_STRICT false
#endif
#define MSL_RUN(thread, group)                                                                    \
  MSL_EXPORT MSL_UNWATCHED void msl_run(msl::detail::Launch* launch, msl::detail::Fault* fault) { \
    msl::detail::services->run(launch, fault, {thread, group, MSL_IS_STRICT});                    \
  }

// A GPU gives an undefined value here, but a CPU would end the process.
MSL_HOOK void __ubsan_handle_divrem_overflow(void* at, void*, void*) {
  msl::detail::services->fail("integer division by zero", ((msl::detail::SourceLocation*)at)->line);
}

#ifdef MSL_STRICT
#include "sanitizer_hooks.h"
#endif

#include "library.h"
