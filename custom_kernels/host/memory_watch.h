// Owns threadgroup memory and, for the emulator, checks every access for bounds and races.
// Part of scheduler.h, which declares `fail`.
#pragma once

#include <dlfcn.h>

namespace msl::detail {

class MemoryWatch {
 public:
  bool strict = false;

  // Returns the arguments to run with. They point into copies, which `end_launch` writes back.
  void* const* begin_launch(const Launch& launch) {
    strict = true;
    for (int i = 0; i < launch.parameters; ++i) {
      Buffer copy = launch.buffers[i];
      copy.data = isolated(copy.bytes);
      if (copy.bytes) memcpy(copy.data, launch.buffers[i].data, copy.bytes);
      arguments.push_back(copy.data + ((char*)launch.arguments[i] - launch.buffers[i].data));
      add({copy, DEVICE, -1, std::min<size_t>(copy.element_bytes, 4)});
    }
    add({{"the argument table", (char*)arguments.data(), arguments.size() * sizeof(void*), sizeof(void*), false}, DEVICE, -1, 4});
    return arguments.data();
  }

  bool has_results_of(const MemoryWatch& other, const Launch& launch) const {
    for (int i = 0; i < launch.parameters; ++i)
      if (regions[i].writable && memcmp(regions[i].data, other.regions[i].data, regions[i].bytes)) return false;
    return true;
  }

  void end_launch(const Launch& launch) const {
    for (int i = 0; i < launch.parameters; ++i)
      if (regions[i].writable && regions[i].bytes) memcpy(launch.buffers[i].data, regions[i].data, regions[i].bytes);
  }

  void begin_group() {
    group_began = ++clock;
    order_group(FENCE_DEVICE | FENCE_THREADGROUP);
    for (Region& region : regions)
      if (strict && region.space == THREADGROUP) memset(region.data, 0xff, region.bytes);
  }

  void begin_thread(const Place* running) { place = running; }

  void order_group(int fences) { group_order.advance(++clock, fences); }
  void order_simdgroup(unsigned index, int fences) { simd_order[index].advance(++clock, fences); }

  void* threadgroup_variable(int id, size_t bytes, const char* name) {
    for (const Region& region : regions)
      if (region.id == id && region.bytes == bytes) return region.data;
    threadgroup_bytes += bytes;
    if (strict && threadgroup_bytes > 32768)
      fail(0, "'%s' takes threadgroup memory to %zu bytes; Metal allows 32768", name, threadgroup_bytes);
    char* data = isolated(bytes);
    memset(data, strict ? 0xff : 0, bytes);
    add({{name, data, bytes, 1, true}, THREADGROUP, id, 1});
    return data;
  }

  void check(const char* address, size_t bytes, Access kind) {
    if (!bytes) return;
    settle();
    for (Region& region : regions) {
      const size_t offset = address - region.data;
      if (offset >= region.bytes || offset + bytes > region.bytes) continue;
      if (kind == WRITE && !region.writable) fail(0, "write to '%s', which is an input", region.name);
      if (region.writable && kind != ATOMIC && bytes >= region.grain) check_order(region, offset, bytes, kind);
      return;
    }
    if (kind != READ || !is_program_data(address)) out_of_bounds(address, kind);
  }

  // Threads may store the same value to one place. The verdict waits until the store has happened.
  void settle() {
    if (!pending.region) return;
    if (memcmp(pending.before, pending.region->data + pending.offset, pending.bytes))
      race(*pending.region, pending.offset, "overwrites", "written", pending.earlier);
    pending.region = nullptr;
  }

 private:
  enum Space { DEVICE, THREADGROUP };

  struct Stamp {
    unsigned long time : 52, thread : 12;  // time 0: never
  };

  struct History {
    Stamp write, first_read, last_read;
  };

  struct Region : Buffer {
    Space space;
    int id;
    size_t grain;  // bytes per History
    std::vector<History> history;
  };

  // When some threads last met, and when their writes to each space last became visible to each other.
  struct Order {
    unsigned long met, visible[2];

    void advance(unsigned long now, int fences) {
      met = now;
      if (fences & FENCE_DEVICE) visible[DEVICE] = now;
      if (fences & FENCE_THREADGROUP) visible[THREADGROUP] = now;
    }
  };

  // In the emulator, unused memory on both sides keeps a near miss from landing in another array.
  char* isolated(size_t bytes) {
    const size_t margin = strict ? ((bytes >> 16) + 1) << 16 : 0;
    return storage.emplace_back(new char[bytes + 2 * margin]).get() + margin;
  }

  void add(Region region) {
    settle();
    if (strict && region.writable) region.history.resize(region.bytes / region.grain + 1);
    regions.push_back(std::move(region));
  }

  // Whether nothing orders an earlier access before the running thread's.
  bool unordered(Stamp earlier, Space space, bool wrote) const {
    if (!earlier.time) return false;
    if (earlier.time < group_began) return space == DEVICE;
    const auto since = [&](const Order& order) { return earlier.time >= (wrote ? order.visible[space] : order.met); };
    const unsigned simdgroup = place->index / 32;
    return earlier.thread != place->index && since(group_order) &&
           (earlier.thread / 32 != simdgroup || since(simd_order[simdgroup]));
  }

  void check_order(Region& region, size_t offset, size_t bytes, Access kind) {
    const Stamp now{clock, place->index};
    for (size_t at = offset; at < offset + bytes; at += region.grain) {
      History& past = region.history[at / region.grain];
      const bool written = unordered(past.write, region.space, true);
      if (kind == READ) {
        if (written) race(region, at, "reads", "written", past.write);
        // Keep a read by another thread, so that a later write by this one still finds it.
        if (!unordered(past.first_read, region.space, false)) past.first_read = past.last_read;
        past.last_read = now;
        continue;
      }
      for (Stamp read : {past.first_read, past.last_read})
        if (unordered(read, region.space, false)) race(region, at, "overwrites", "read", read);
      if (written && !pending.region) {
        pending = {&region, at, std::min(offset + bytes - at, sizeof(pending.before)), past.write};
        memcpy(pending.before, region.data + at, pending.bytes);
      }
      past.write = now;
    }
  }

  [[noreturn]] void race(const Region& region, size_t offset, const char* does, const char* done, Stamp earlier) const {
    const char* unit = region.space == DEVICE ? "element" : "byte";
    const size_t at = offset / region.element_bytes;
    if (earlier.time < group_began)
      fail(0, "data race: %s %zu of '%s' was %s by another threadgroup, and this one %s it", unit, at, region.name, done, does);
    fail(0, "missing barrier: thread %u of the threadgroup %s %s %zu of '%s', %s by thread %u with no %s barrier between",
         place->index, does, unit, at, region.name, done, unsigned(earlier.thread),
         region.space == DEVICE ? "mem_device" : "mem_threadgroup");
  }

  // Constant tables, and the dialect's own variables.
  bool is_program_data(const char* address) {
    const size_t page = size_t(address) >> 12;
    if (std::find(program_pages.begin(), program_pages.end(), page) != program_pages.end()) return true;
    Dl_info library;
    if (!dladdr(address, &library)) return false;
    program_pages.push_back(page);
    return true;
  }

  [[noreturn]] void out_of_bounds(const char* address, Access kind) const {
    const auto gap = [&](const Region& r) { return address < r.data ? r.data - address : address - r.data - long(r.bytes); };
    const Region& near = *std::min_element(regions.begin(), regions.end(), [&](auto& a, auto& b) { return gap(a) < gap(b); });
    const Triple at = place->thread_position_in_grid();
    const long size = near.element_bytes;
    fail(0, "out-of-bounds %s by thread (%u, %u, %u): %s %ld of the nearest array, '%s', which has %ld",
         kind == READ ? "read" : "write", at.x, at.y, at.z, near.space == DEVICE ? "element" : "byte",
         (address - near.data) / size, near.name, long(near.bytes) / size);
  }

  std::vector<Region> regions;
  std::vector<void*> arguments;
  std::vector<std::unique_ptr<char[]>> storage;
  std::vector<size_t> program_pages;
  size_t threadgroup_bytes = 0;
  unsigned long clock = 0, group_began = 0;
  Order group_order{}, simd_order[32]{};
  const Place* place = nullptr;
  struct {
    Region* region;
    size_t offset, bytes;
    Stamp earlier;
    char before[32];
  } pending{};
};

}  // namespace msl::detail
