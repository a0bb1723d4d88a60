// One run of a kernel on the host, over arrays that MLX has given memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "launch.h"
#include "mlx/array.h"
#include "workers.h"

namespace msl::detail {

namespace mx = mlx::core;

// These two are mirrored in mlxbridge/msl/node.py.
enum Role { DATA, SHAPE, STRIDES, NDIM };
enum Mode { UNCHECKED, CHECKED, STRICT };  // whether a run can fault, and whether it is the emulator's

struct Parameter {
  std::string name;
  Role role;
  int array;  // counting inputs, then outputs
};

// A compiled kernel. Like its library, it lasts as long as the process.
struct HostKernel {
  Run* run;
  Mode mode;
  bool row_contiguous;
  int inputs, outputs, cores;
  std::vector<Parameter> parameters;
};

struct Geometry {
  Triple grid, threadgroup;
};

// Holds addresses and copies alone, so that it can wait in a stream's queue. MLX keeps the memory meanwhile.
class Dispatch {
 public:
  Dispatch(const HostKernel& kernel, Geometry geometry) : kernel(kernel), geometry(geometry) {}

  void add_input(const mx::array& x) { add(x); }

  void add_output(const mx::array& x, std::optional<float> init_value) {
    Operand& output = add(x);
    if (init_value) {
      const mx::array value(*init_value, x.dtype());
      memcpy(&output.filling.emplace(), value.data<char>(), x.itemsize());
    } else if (kernel.mode == STRICT) {
      output.filling = x.dtype() == mx::bool_ ? 1 : ~0ul;  // NaN in every floating type
    }
  }

  Fault run() {
    size_t bytes = 0;
    for (Operand& operand : operands) {
      if (operand.filling) fill(operand);
      bytes += operand.bytes;
    }
    void* arguments[MAX_PARAMETERS];
    Buffer buffers[MAX_PARAMETERS];
    const int parameters = kernel.parameters.size();
    for (int i = 0; i < parameters; ++i) arguments[i] = bind(kernel.parameters[i], buffers[i]);

    Place place;
    place.set_dispatch(geometry.grid, geometry.threadgroup, 1);
    const size_t groups = size_t(place.groups.x) * place.groups.y * place.groups.z;
    const size_t cores = kernel.mode == STRICT ? 1 : kernel.cores;
    const size_t workers = std::min({cores, groups, 1 + bytes / BYTES_PER_WORKER});
    const size_t batch = std::max<size_t>(1, groups / (16 * workers));
    Launch launch{geometry.grid, geometry.threadgroup, 0, groups, batch, arguments, buffers, parameters};

    Fault first{};
    std::atomic<bool> faulted = false;
    Workers::share(workers, [&] {
      Fault fault;
      fault.message[0] = 0;
      kernel.run(&launch, &fault);
      if (fault.message[0] && !faulted.exchange(true)) first = fault;
    });
    return first;
  }

 private:
  static constexpr int MAX_PARAMETERS = 31;            // Metal's limit, which Python has checked
  static constexpr size_t BYTES_PER_WORKER = 1 << 18;  // one core gets through these while another wakes

  struct Operand {
    mx::Shape shape;
    mx::Strides strides;
    int ndim;
    char *first, *lowest;  // element 0, and where the memory begins
    size_t bytes, element_bytes;
    std::optional<uint64_t> filling;
  };

  Operand& add(const mx::array& x) {
    char* first = x.size() ? const_cast<char*>(x.data<char>()) : nullptr;
    int64_t below = 0, above = 0;
    for (size_t axis = 0; x.size() && axis < x.ndim(); ++axis) {
      const int64_t reach = (x.shape()[axis] - 1) * x.strides()[axis] * int64_t(x.itemsize());
      (reach < 0 ? below : above) += reach;
    }
    const size_t bytes = x.size() ? above - below + x.itemsize() : 0;
    return operands.emplace_back(Operand{x.shape(), x.strides(), int(x.ndim()), first, first + below, bytes, x.itemsize()});
  }

  static void fill(const Operand& x) {
    if (!x.bytes) return;
    if (!*x.filling) return void(memset(x.first, 0, x.bytes));
    memcpy(x.first, &*x.filling, x.element_bytes);
    for (size_t done = x.element_bytes; done < x.bytes; done *= 2) memcpy(x.first + done, x.first, std::min(done, x.bytes - done));
  }

  void* bind(const Parameter& parameter, Buffer& buffer) {
    Operand& x = operands[parameter.array];
    const char* name = parameter.name.c_str();
    const auto integers = [&](auto* values, int count) {
      buffer = {name, (char*)values, count * sizeof(*values), sizeof(*values), false};
      return buffer.data;
    };
    if (parameter.role == SHAPE) return integers(x.shape.data(), x.ndim);
    if (parameter.role == STRIDES) return integers(x.strides.data(), x.ndim);
    if (parameter.role == NDIM) return integers(&x.ndim, 1);
    buffer = {name, x.lowest, x.bytes, x.element_bytes, parameter.array >= kernel.inputs};
    return x.first;
  }

  const HostKernel& kernel;
  Geometry geometry;
  std::vector<Operand> operands;
};

}  // namespace msl::detail
