// Runs a dispatch on the host with Metal's geometry. Each thread of a threadgroup is a fiber that runs
// until a barrier or SIMD function. Built once, as a library of its own.
#pragma once

#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <memory>
#include <vector>

#include "launch.h"

namespace msl::detail {

[[noreturn]] static void fail(int line, const char* format, ...) __attribute__((format(printf, 2, 3)));

}

#include "memory_watch.h"
#include "unset_locals.h"

namespace msl::detail {

constexpr unsigned WIDTH = 32;
constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16, ENTRY_BYTES = 1 << 12;

struct Fiber {
  enum State { READY, AT_SIMD, AT_BARRIER, DONE };

  jmp_buf context;
  char* stack;  // followed by as many bytes of marks, for UnsetLocals
  Place place;
  State state;
  unsigned depth;      // branches entered and not yet left
  unsigned long path;  // which way it went at each, a bit apiece
  unsigned rank;       // of the call it waits at: lanes in deeper branches go first
  int line, fences, bytes;
  const void* value;  // what it offers in an exchange

  bool owns(const char* address, size_t bytes) const { return address >= stack && address + bytes <= stack + STACK_BYTES; }
  unsigned char* marks(const char* address) const { return (unsigned char*)address + STACK_BYTES; }

  ~Fiber() { munmap(stack, 2 * STACK_BYTES); }
};

struct Scheduler {
  std::vector<std::unique_ptr<Fiber>> fibers;
  jmp_buf context, aborted;
  Fiber* current;
  void* const* arguments;
  Entries entries;
  Fault* fault;
  MemoryWatch memory;
  UnsetLocals locals;
  bool silent;             // while a launch is repeated
  unsigned active;         // the lanes of the exchange just made,
  char values[WIDTH * 32];  // and what they offered
};

static thread_local Scheduler scheduler;

static void fail(int line, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(scheduler.fault->message, sizeof(Fault::message), format, values);
  va_end(values);
  scheduler.fault->line = line;
  _longjmp(scheduler.aborted, 1);
}

static void suspend(Scheduler& s, Fiber::State state) {
  s.memory.settle();
  s.current->state = state;
  if (!_setjmp(s.current->context)) _longjmp(s.context, 1);
}

static void fiber_main() {
  for (Scheduler& s = scheduler;;) {
    suspend(s, Fiber::DONE);
    const Place place = s.current->place;  // on the stack, where the kernel may read it
    s.entries.thread(s.arguments, &place);
  }
}

static void add_fiber(Scheduler& s) {
  void* stack = mmap(nullptr, 2 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) fail(0, "no memory for the stacks of a threadgroup");
  mprotect(stack, GUARD_BYTES, PROT_NONE);
  s.current = s.fibers.emplace_back(new Fiber()).get();
  s.current->stack = (char*)stack;
  ucontext_t start;
  getcontext(&start);
  // Apple's makecontext zeroes all that it is given. So it gets the top alone, and the stack grows on from there.
  start.uc_stack.ss_size = ENTRY_BYTES;
  // Stacks that all start at one alignment would fight over the same few cache sets.
  start.uc_stack.ss_sp = (char*)stack + STACK_BYTES - ENTRY_BYTES - s.fibers.size() % 64 * 448;
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  if (!_setjmp(s.context)) setcontext(&start);
}

static __attribute__((noinline)) void resume(Scheduler& s, Fiber& fiber) {
  s.current = &fiber;
  s.memory.begin_thread(&fiber.place);
  if (!_setjmp(s.context)) _longjmp(fiber.context, 1);
}

// Runs the lanes of one SIMD group until each has returned or reached a threadgroup barrier.
static void run_simdgroup(Scheduler& s, unsigned first, unsigned count) {
  for (const auto* lanes = &s.fibers[first];;) {
    const Fiber* leader = nullptr;
    for (unsigned i = 0; i < count; ++i) {
      if (lanes[i]->state == Fiber::READY) resume(s, *lanes[i]);
      if (lanes[i]->state == Fiber::AT_SIMD && (!leader || lanes[i]->rank > leader->rank)) leader = lanes[i].get();
    }
    if (!leader) return;
    // Metal leaves an inactive lane's value undefined, so the emulator makes it NaN.
    memset(s.values, s.memory.strict ? 0xff : 0, WIDTH * leader->bytes);
    s.active = 0;
    for (unsigned i = 0; i < count; ++i) {
      Fiber& lane = *lanes[i];
      if (lane.state != Fiber::AT_SIMD || lane.rank != leader->rank) continue;
      if (lane.line != leader->line || lane.path != leader->path || lane.bytes != leader->bytes) continue;
      if (lane.bytes) memcpy(s.values + i * lane.bytes, lane.value, lane.bytes);
      lane.state = Fiber::READY;
      s.active |= 1u << i;
    }
    if (leader->line) s.memory.order_simdgroup(first / WIDTH, leader->fences);
  }
}

static void run_group(Scheduler& s, const Place& group) {
  const unsigned count = group.extent.volume();
  while (s.fibers.size() < count) add_fiber(s);
  for (unsigned i = 0; i < count; ++i) {
    Fiber& fiber = *s.fibers[i];
    fiber.place = group;
    fiber.place.set_thread(i);
    fiber.state = Fiber::READY;
  }
  s.memory.begin_group();
  for (;;) {
    for (unsigned first = 0; first < count; first += WIDTH) run_simdgroup(s, first, std::min(WIDTH, count - first));
    const auto end = s.fibers.begin() + count;
    const auto found = std::find_if(s.fibers.begin(), end, [](auto& f) { return f->state == Fiber::AT_BARRIER; });
    if (found == end) return;
    const Fiber& waiting = **found;
    for (unsigned i = 0; i < count; ++i) {
      Fiber& fiber = *s.fibers[i];
      const bool returned = fiber.state == Fiber::DONE;
      if (s.memory.strict && (returned || fiber.line != waiting.line))
        fail(waiting.line, "a threadgroup_barrier that only some threads reach: thread %u of the threadgroup waits, while thread %u %s",
             waiting.place.index, i, returned ? "has returned" : "waits at another barrier");
      if (!returned) fiber.state = Fiber::READY;
    }
    s.memory.order_group(waiting.fences);
  }
}

static Scheduler& wait(Fiber::State state, int line, int fences, const void* value, int bytes) {
  Scheduler& s = scheduler;
  Fiber& fiber = *s.current;
  fiber.rank = 2 * fiber.depth + (line ? 1 : 2);  // the end of a branch outranks what follows it
  fiber.line = line;
  fiber.fences = fences;
  fiber.value = value;
  fiber.bytes = bytes;
  suspend(s, state);
  return s;
}

// Returns false after a fault, which `s.fault` then describes.
static __attribute__((noinline)) bool run_groups(Scheduler& s, Launch& launch) {
  s.memory = {};
  if (_setjmp(s.aborted)) {
    s.fibers.clear();
    return false;
  }
  s.arguments = s.entries.strict ? s.memory.begin_launch(launch) : launch.arguments;
  Place group;
  group.set_dispatch(launch.grid, launch.size, WIDTH);
  for (unsigned long long next, last; launch.claim(next, last);) {
    for (; next < last; ++next) {
      group.set_group(next);
      s.entries.group ? s.entries.group(s.arguments, &group) : run_group(s, group);
    }
  }
  return true;
}

// Whether a launch would not give `results`, if these variables began as something other than zero.
static bool depends_on(Scheduler& s, Launch launch, UnsetLocals::Set variables, const MemoryWatch& results) {
  // In every floating type: NaN, and a huge number of each sign, since min and max pass over NaN.
  for (unsigned char byte : {0xff, 0x7b, 0xfb}) {
    s.locals.begin_with(variables, byte);
    launch.next = 0;
    if (!run_groups(s, launch) || !s.memory.has_results_of(results, launch)) return true;
  }
  return false;
}

static void run_strictly(Scheduler& s, Launch& launch) {
  s.locals = {};
  if (!run_groups(s, launch)) return;
  const MemoryWatch results = std::move(s.memory);
  const UnsetLocals::Set suspects = s.locals.suspects;
  s.silent = true;
  if (suspects.any() && depends_on(s, launch, suspects, results)) {
    // With the earlier ones, in case it takes two to change the result.
    UnsetLocals::Set tried;
    size_t culprit = 0;
    do {
      while (!suspects[++culprit]) {}
    } while (tried.set(culprit) != suspects && !depends_on(s, launch, tried, results));
    s.fault->line = s.locals.variables[culprit].line;
    snprintf(s.fault->message, sizeof(Fault::message),
             "'%s' is uninitialised when it is read, and the result depends on it", s.locals.variables[culprit].name);
  }
  results.end_launch(launch);
}

static void run(Launch* launch, Fault* fault, Entries entries) {
  Scheduler& s = scheduler;
  s.entries = entries;
  s.fault = fault;
  s.silent = false;
  entries.strict ? run_strictly(s, *launch) : void(run_groups(s, *launch));
  s.memory = {};
}

static void access(const void* where, unsigned long bytes, Access kind) {
  Scheduler& s = scheduler;
  const char* address = (const char*)where;
  if (s.current->owns(address, bytes)) s.locals.access(address, s.current->marks(address), bytes, kind);
  else s.memory.check(address, bytes, kind);
}

static void* declare_unset(void* where, unsigned long bytes, int number, const char* name, int line) {
  Scheduler& s = scheduler;
  char* address = (char*)where;
  if (s.current->owns(address, bytes)) s.locals.declare(address, s.current->marks(address), bytes, number, {name, line});
  return where;
}

static void print(const char* format, ...) {
  va_list values;
  va_start(values, format);
  if (!scheduler.silent) vprintf(format, values);
  va_end(values);
  fflush(stdout);
}

static const Services SERVICES = {
    run,
    [](int fences, int line) { wait(Fiber::AT_BARRIER, line, fences, nullptr, 0); },
    [](int fences, int line) { wait(Fiber::AT_SIMD, line, fences, nullptr, 0); },
    [](const void* mine, void* all, int bytes, int line, unsigned* lane) {
      if (bytes > 32) fail(line, "SIMD-group functions take scalars and vectors only");
      const Scheduler& s = wait(Fiber::AT_SIMD, line, 0, mine, bytes);
      memcpy(all, s.values, WIDTH * bytes);
      *lane = s.current->place.index % WIDTH;
      return s.active;
    },
    [] { return scheduler.current->place.index % WIDTH; },
    [](bool taken) {
      Fiber& fiber = *scheduler.current;
      fiber.depth += 1;
      fiber.path = fiber.path << 1 | taken;
    },
    [] {
      Fiber& fiber = *scheduler.current;
      fiber.depth -= 1;
      fiber.path >>= 1;
      wait(Fiber::AT_SIMD, 0, 0, nullptr, 0);
    },
    [](int id, unsigned long bytes, const char* name) { return scheduler.memory.threadgroup_variable(id, bytes, name); },
    access,
    declare_unset,
    print,
    [](const char* message, int line) { fail(line, "%s", message); },
};

}  // namespace msl::detail

MSL_EXPORT const void* msl_services() { return &msl::detail::SERVICES; }
