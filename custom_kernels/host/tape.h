// The nodes that a call added to MLX's graph, kept so that they can be added again for other inputs.
// Unlike `mx.compile`, a tape fuses nothing, so it builds no code, and it serves inside transforms too.
#pragma once

#include <cstring>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace msl::detail {

namespace mx = mlx::core;

class Tape {
 public:
  using Arrays = std::vector<mx::array>;

  // Whatever has no primitive and is not among the inputs is a constant. Those in `lent` are alive anyway.
  Tape(const Arrays& inputs, const Arrays& outputs, const Arrays& lent) {
    for (const mx::array& x : lent) free_of_charge.insert(x.id());
    for (const mx::array& x : inputs) give_place(x);
    for (const mx::array& y : outputs) results.push_back(place_of(y));
    places = {};
    free_of_charge = {};
  }

  Arrays replay(Arrays values) const {
    for (const Step& step : steps) {
      Arrays operands;
      for (int place : step.operands) operands.push_back(values[place]);
      if (step.constant) {
        values.push_back(*step.constant);
      } else if (step.shapes.size() == 1) {
        values.push_back(node(step, std::move(operands)));
      } else {
        for (mx::array& y : mx::array::make_arrays(step.shapes, step.dtypes, step.primitive, operands)) values.push_back(y);
      }
    }
    Arrays outputs;
    for (int place : results) outputs.push_back(values[place]);
    return outputs;
  }

  bool is_whole() const { return bytes <= MOST_BYTES; }

 private:
  static constexpr size_t MOST_BYTES = 1 << 20, BYTES_PER_STEP = 512;

  // A constant, or a node. Values are numbered in order: the inputs, then what each step gives.
  struct Step {
    std::optional<mx::array> constant;
    std::shared_ptr<mx::Primitive> primitive;
    std::vector<int> operands;
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
  };

  // Nodes can share a primitive, except for these three, which mx.vmap rewrites in place.
  static mx::array node(const Step& step, Arrays operands) {
    mx::Primitive& primitive = *step.primitive;
    const auto is = [&](const char* name) { return !strcmp(primitive.name(), name); };
    if (is("Reshape")) return mx::reshape(operands[0], step.shapes[0], primitive.stream());
    if (is("Broadcast")) return mx::broadcast_to(operands[0], step.shapes[0], primitive.stream());
    if (is("Transpose")) return mx::transpose(operands[0], static_cast<const mx::Transpose&>(primitive).state(), primitive.stream());
    return mx::array(step.shapes[0], step.dtypes[0], step.primitive, std::move(operands));
  }

  void give_place(const mx::array& x) { places.emplace(x.id(), places.size()); }

  int place_of(const mx::array& x) {
    if (places.count(x.id())) return places[x.id()];
    bytes += BYTES_PER_STEP;
    if (!is_whole()) return 0;
    Step step;
    if (x.has_primitive() && x.status() == mx::array::Status::unscheduled) {
      step.primitive = x.primitive_ptr();
      for (const mx::array& operand : x.inputs()) step.operands.push_back(place_of(operand));
      for (const mx::array& y : x.outputs()) {
        step.shapes.push_back(y.shape());
        step.dtypes.push_back(y.dtype());
        give_place(y);
      }
    } else {
      step.constant = x;
      bytes += free_of_charge.count(x.id()) ? 0 : x.nbytes();
      give_place(x);
    }
    steps.push_back(std::move(step));
    return places[x.id()];
  }

  std::unordered_map<uintptr_t, int> places;     // only while recording
  std::unordered_set<uintptr_t> free_of_charge;  // likewise
  size_t bytes = 0;                              // that it keeps alive
  std::vector<Step> steps;
  std::vector<int> results;
};

}  // namespace msl::detail
