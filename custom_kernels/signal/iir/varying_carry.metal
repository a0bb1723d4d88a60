#include "signal/iir/varying_carry.h"
// Carries a state through maps [rows, count, 6]. A thread takes a run of `span[0]` maps, and a group as many runs as it
// has threads. With SUMMARY it writes the one map that does what they all do. Otherwise it begins with
// starts [rows, at least groups, 2], and writes the state before each map and after the last: out is [rows, count + 1, 2].
constexpr int BATCH = LANES == 1 ? 1 : 8;  // a GPU's loads are slow, so several are issued before the first is used
const int count = maps_shape[1], length = span[0], runs = (count - 1) / length + 1, groups = (runs - 1) / THREADS + 1;
const int worker = thread_position_in_threadgroup.x, group = threadgroup_position_in_grid.x % groups;
const long row = threadgroup_position_in_grid.x / groups;
const int run = min(group * THREADS + worker, runs - 1), busy = min(THREADS, runs - group * THREADS);
const int begin = run * length, steps = worker < busy ? min(length, count - begin) : 0;
const auto mine = maps + (row * count + begin) * 6;
device float2* results = (device float2*)out + (SUMMARY ? threadgroup_position_in_grid.x * 3l : row * (count + 1) + begin);

threadgroup float2 summaries[3 * THREADS], entering[THREADS];
Carried whole(SUMMARY ? float2(0.0f) : load2(starts + (row * starts_shape[1] + group) * 2));
if (SUMMARY || THREADS > 1) {
  Carried own(float2(0.0f));
  own.template pass<true, BATCH>(mine, steps, entering);
  own.summarise(summaries + 3 * worker);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (worker == 0) whole.template pass<SUMMARY, BATCH>((threadgroup float*)summaries, busy, entering);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

if (SUMMARY) {
  if (worker == 0) whole.summarise(results);
} else if (worker < busy) {
  Carried own(THREADS > 1 ? entering[worker] : whole.state);
  own.template pass<false, BATCH>(mine, steps, results);
  if (run == runs - 1) results[steps] = own.state;
}
