// A kernel on the CPU as a lazy node of MLX's graph. Built once, against the installed MLX, as a library of its own.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "dispatch.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "tape.h"

namespace msl::detail {

// Both are set by `msl_connect`, and explained in mlxbridge/internals/.
static size_t instance_offset;
static mx::Primitive* messenger;

static mx::array& array_in(int64_t python_object) { return *reinterpret_cast<mx::array*>(python_object + instance_offset); }

static std::vector<mx::array> arrays_in(const int64_t* python_objects, int count) {
  std::vector<mx::array> arrays;
  for (int i = 0; i < count; ++i) arrays.push_back(array_in(python_objects[i]));
  return arrays;
}

// Python raises the error, and MLX's bindings carry it through the C++ frames to whoever called MLX.
[[noreturn]] static void raise(const HostKernel& kernel, int line, const char* message) {
  const std::string text = std::to_string(size_t(&kernel)) + " " + std::to_string(line) + " " + message;
  const mx::array bytes((const uint8_t*)text.data(), {int(text.size())}, mx::uint8);
  messenger->vjp({bytes, bytes}, {bytes}, {0}, {bytes});
  throw std::runtime_error(message);
}

// Runs what this thread has queued on GPUs, which MLX would otherwise hold back until its evaluation ends.
static void flush_gpus() {
  for (const mx::Stream& stream : mx::get_streams()) {
    try {
      if (stream.device == mx::Device::gpu) mx::synchronize(stream);
    } catch (const std::runtime_error& error) {
      if (!strstr(error.what(), "in current thread")) throw;  // or else it is another thread's stream
    }
  }
}

// Waits for all that is queued on a CPU stream, which may itself be waiting for a GPU.
static void drain(mx::Stream stream) {
  using namespace std::chrono_literals;
  const auto reached = std::make_shared<std::promise<void>>();
  const auto future = reached->get_future();
  mx::scheduler::enqueue(stream, [reached] { reached->set_value(); });
  // An idle stream answers sooner than this thread would wake from a sleep.
  const auto is_ready = [&] { return future.wait_for(0s) == std::future_status::ready; };
  const auto patience = std::chrono::steady_clock::now() + 200us;
  while (!is_ready() && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
  if (!is_ready()) flush_gpus();
  future.wait();
  mx::scheduler::check_error(stream);
}

// As NumPy does. Touching fresh memory a small page at a time can take longer than the kernel.
static void prefer_huge_pages(mx::array& x) {
#ifdef MADV_HUGEPAGE
  const size_t page = getpagesize(), first = size_t(x.data<char>()) / page * page;
  if (x.nbytes() >= 4 << 20) madvise((void*)first, x.nbytes(), MADV_HUGEPAGE);
#endif
}

class Node : public mx::Primitive {
 public:
  using Arrays = std::vector<mx::array>;

  Node(const HostKernel& kernel, Geometry geometry, std::optional<float> init_value)
      : Primitive(mx::default_stream(mx::Device::cpu)), kernel(kernel), geometry(geometry), init_value(init_value) {}

  const char* name() const override { return "HostKernel"; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    auto& encoder = mx::cpu::get_command_encoder(stream());
    Dispatch dispatch(kernel, geometry);
    for (const mx::array& x : inputs) {
      const bool needs_copy = kernel.row_contiguous && !x.flags().row_contiguous && x.size();
      if (needs_copy) encoder.add_temporary(contiguous_copy(x));
      dispatch.add_input(needs_copy ? encoder.temporaries().back() : x);
    }
    // Large outputs wait for the memory that earlier work will free. MLX itself runs far ahead of its stream.
    size_t bytes = 0;
    for (const mx::array& y : outputs) bytes += y.nbytes();
    if (kernel.mode != UNCHECKED || bytes >= LARGE_BYTES) drain(stream());
    for (mx::array& y : outputs) {
      y.set_data(mx::allocator::malloc(y.nbytes()));
      prefer_huge_pages(y);
      dispatch.add_output(y, init_value);
    }
    if (kernel.mode == UNCHECKED) return encoder.dispatch([dispatch = std::move(dispatch)]() mutable { dispatch.run(); });

    // An error in a stream is reported once, to whoever asks next, and the outputs then pass for results.
    // One from here leaves them unevaluated, so that every attempt to read them, or what they feed, fails.
    const Fault fault = dispatch.run();
    if (fault.message[0]) raise(kernel, fault.line, fault.message);
  }

  void eval_gpu(const Arrays&, Arrays&) override { raise(kernel, 0, "it was built for the CPU"); }

  Arrays vjp(const Arrays&, const Arrays&, const std::vector<int>&, const Arrays&) override { no_derivative(); }
  Arrays jvp(const Arrays&, const Arrays&, const std::vector<int>&) override { no_derivative(); }

  std::pair<Arrays, std::vector<int>> vmap(const Arrays&, const std::vector<int>&) override {
    raise(kernel, 0, "it has no rule for mx.vmap: give it one with mx.custom_function");
  }

 private:
  static constexpr size_t LARGE_BYTES = 1 << 20;

  [[noreturn]] void no_derivative() { raise(kernel, 0, "it has no derivative: give it one with mx.custom_function"); }

  // Strides are unknown until now, and MLX exports its copies through a primitive alone.
  mx::array contiguous_copy(const mx::array& x) {
    const mx::array node = mx::contiguous(x, false, stream());
    Arrays copy{mx::array(x.shape(), x.dtype(), nullptr, {})};
    node.primitive().eval_cpu({x}, copy);
    return copy[0];
  }

  const HostKernel& kernel;
  Geometry geometry;
  std::optional<float> init_value;
};

}  // namespace msl::detail

// Python calls these, and holds its lock meanwhile.

MSL_EXPORT void msl_connect(size_t instance_offset, int64_t messenger) {
  namespace detail = msl::detail;
  detail::instance_offset = instance_offset;
  // Never released: its Python function could not be, once the interpreter has gone.
  detail::messenger = (new std::shared_ptr(detail::array_in(messenger).primitive_ptr()))->get();
}

// All that this thread's new nodes depend on, besides their inputs: its stream, times four, plus 1 inside a
// transform, where an array that is marked as a tracer counts as one, and 2 inside a rule, where any array does.
MSL_EXPORT int msl_situation() {
  namespace mx = mlx::core;
  static const mx::array *const plain = new mx::array(0), *const marked = [] {
    auto* probe = new mx::array(0);
    probe->set_tracer(true);
    return probe;
  }();
  return 4 * mx::default_stream(mx::default_device()).index + marked->is_tracer() + plain->is_tracer();
}

// `numbers` holds the mode, whether inputs must be row-contiguous, the counts of inputs, outputs, cores and
// parameters, and then each parameter's role and array.
MSL_EXPORT void* msl_define(msl::detail::Run* run, const int64_t* numbers, const char* const* names) {
  using namespace msl::detail;
  auto* kernel = new HostKernel{run, Mode(numbers[0]), bool(numbers[1]), int(numbers[2]), int(numbers[3]), int(numbers[4])};
  for (int i = 0; i < numbers[5]; ++i) kernel->parameters.push_back({names[i], Role(numbers[6 + 2 * i]), int(numbers[7 + 2 * i])});
  return kernel;
}

// `numbers` holds the grid, the threadgroup, the inputs' and outputs' Python objects, and then each output's
// rank and shape. The outputs bring their dtypes, and become the node's. Returns false if a shape is impossible.
MSL_EXPORT bool msl_add_node(const msl::detail::HostKernel* kernel, const int64_t* numbers, const float* init_value) {
  using namespace msl::detail;
  const auto triple = [&](int at) { return Triple{unsigned(numbers[at]), unsigned(numbers[at + 1]), unsigned(numbers[at + 2])}; };
  const int64_t *inputs = numbers + 6, *outputs = inputs + kernel->inputs, *next = outputs + kernel->outputs;
  std::vector<mx::Shape> shapes(kernel->outputs);
  std::vector<mx::Dtype> dtypes;
  for (int i = 0; i < kernel->outputs; ++i) {
    int64_t bytes = array_in(outputs[i]).itemsize();
    for (int64_t rank = *next++; rank--; ++next) {
      if (*next < 0 || *next > INT32_MAX || __builtin_mul_overflow(bytes, *next, &bytes)) return false;
      shapes[i].push_back(*next);
    }
    dtypes.push_back(array_in(outputs[i]).dtype());
  }
  const auto node = std::make_shared<Node>(*kernel, Geometry{triple(0), triple(3)}, init_value ? std::optional(*init_value) : std::nullopt);
  const auto arrays = mx::array::make_arrays(std::move(shapes), dtypes, node, arrays_in(inputs, kernel->inputs));
  for (int i = 0; i < kernel->outputs; ++i) array_in(outputs[i]).overwrite_descriptor(arrays[i]);
  return true;
}

// Points each Python object at a new array of the same shape and dtype, which nothing can evaluate.
MSL_EXPORT void msl_forget_values(const int64_t* objects, int count) {
  for (int i = 0; i < count; ++i) {
    mlx::core::array& x = msl::detail::array_in(objects[i]);
    x.overwrite_descriptor(mlx::core::array(x.shape(), x.dtype(), nullptr, {}));
  }
}

// `objects` holds the inputs, the outputs, and here the lent constants. Returns null if the tape would be too large.
MSL_EXPORT void* msl_record(const int64_t* objects, int inputs, int outputs, int lent) {
  using namespace msl::detail;
  Tape tape(arrays_in(objects, inputs), arrays_in(objects + inputs, outputs), arrays_in(objects + inputs + outputs, lent));
  return tape.is_whole() ? new Tape(std::move(tape)) : nullptr;
}

MSL_EXPORT void msl_replay(const msl::detail::Tape* tape, const int64_t* objects, int inputs) {
  using namespace msl::detail;
  const int64_t* next = objects + inputs;
  for (const mx::array& y : tape->replay(arrays_in(objects, inputs))) array_in(*next++).overwrite_descriptor(y);
}

MSL_EXPORT void msl_erase(const msl::detail::Tape* tape) { delete tape; }
