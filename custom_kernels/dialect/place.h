// Where a thread sits in a dispatch. Each method is the Metal attribute of the same name.
#pragma once

namespace msl::detail {

struct Triple {
  unsigned x, y, z;
  unsigned volume() const { return x * y * z; }
};

struct Place {
  Triple grid;      // threads in the dispatch
  Triple groups;    // threadgroups in the dispatch
  Triple size;      // threads in a full threadgroup
  Triple group;     // this threadgroup's position
  Triple extent;    // threads in this threadgroup: fewer than `size` at the grid's far edges
  Triple position;  // this thread's position in its threadgroup
  unsigned index;   // the same, flattened over `extent`
  unsigned lanes;   // SIMD width

  void set_dispatch(Triple threads, Triple per_group, unsigned width) {
    grid = threads;
    size = per_group;
    groups = {covering(grid.x, size.x), covering(grid.y, size.y), covering(grid.z, size.z)};
    lanes = width;
  }

  void set_group(unsigned long long flat) {
    const unsigned long long row = flat / groups.x;
    group = {unsigned(flat - row * groups.x), unsigned(row % groups.y), unsigned(row / groups.y)};
    extent = {clipped(grid.x, size.x, group.x), clipped(grid.y, size.y, group.y), clipped(grid.z, size.z, group.z)};
  }

  void set_thread(unsigned flat) {
    index = flat;
    position = {flat % extent.x, flat / extent.x % extent.y, flat / (extent.x * extent.y)};
  }

  Triple thread_position_in_grid() const {
    return {group.x * size.x + position.x, group.y * size.y + position.y, group.z * size.z + position.z};
  }
  Triple thread_position_in_threadgroup() const { return position; }
  Triple threadgroup_position_in_grid() const { return group; }
  Triple threadgroups_per_grid() const { return groups; }
  Triple threads_per_grid() const { return grid; }
  Triple threads_per_threadgroup() const { return extent; }
  Triple dispatch_threads_per_threadgroup() const { return size; }
  Triple grid_origin() const { return {0, 0, 0}; }
  Triple grid_size() const { return grid; }
  unsigned thread_index_in_threadgroup() const { return index; }
  unsigned threads_per_simdgroup() const { return lanes; }
  unsigned thread_execution_width() const { return lanes; }
  unsigned thread_index_in_simdgroup() const { return index % lanes; }
  unsigned simdgroup_index_in_threadgroup() const { return index / lanes; }
  unsigned simdgroups_per_threadgroup() const { return covering(extent.volume(), lanes); }
  unsigned dispatch_simdgroups_per_threadgroup() const { return covering(size.volume(), lanes); }
  unsigned thread_index_in_quadgroup() const { return index % 4; }
  unsigned quadgroup_index_in_threadgroup() const { return index / 4; }
  unsigned quadgroups_per_threadgroup() const { return covering(extent.volume(), 4); }
  unsigned dispatch_quadgroups_per_threadgroup() const { return covering(size.volume(), 4); }

  static unsigned covering(unsigned count, unsigned step) { return (count + step - 1) / step; }
  static unsigned clipped(unsigned total, unsigned step, unsigned at) {
    return total - at * step < step ? total - at * step : step;
  }
};

}  // namespace msl::detail
