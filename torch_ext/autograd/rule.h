// How a private operator is differentiated. One autograd node serves every rule, so each works with
// the library alone, under torch.func and under compiled autograd.
#pragma once

#include <torch/library.h>

#include <functional>

#include "torch_ext/autograd/values.h"

namespace fulmen {

// A tensor argument that requires a gradient.
struct Input {
  std::string_view name;
  c10::SymDimVector shape;
  at::ScalarType dtype;
  bool is_wanted = true;  // by the backward pass that is running
};

struct Wanted : c10::SmallVector<Input, 3> {
  // Null unless that argument's gradient is wanted.
  const Input* operator()(std::string_view name) const {
    const auto is_it = [&](const Input& input) { return input.is_wanted && input.name == name; };
    const Input* found = std::find_if(begin(), end(), is_it);
    return found == end() ? nullptr : found;
  }
};

struct BackwardPass {
  Values saved;
  Tensors grads;  // of the results; one that nothing used is undefined
  const Wanted& wanted;
  bool results_have_changed = false;  // in place, since the forward pass
  bool is_last_reader = false;        // of the saved tensors, and is not being traced
};

struct Rule {
  // Picks what the backward pass needs. Compiled autograd is specialised on all but the tensors.
  using Save = std::function<Values(Values arguments, const Tensors& results, const Wanted&)>;
  // Returns gradients under their arguments' names. Some result has a gradient.
  using Backward = std::function<Values(const BackwardPass&)>;
  // For forward mode: the one result's tangent, from the arguments and each one's tangent or None.
  using Tangent =
      std::function<Tensor(const Values&, const Values& tangents, const Tensor& result)>;

  std::string public_name;
  Backward backward;
  Save save = [](Values arguments, const Tensors&, const Wanted&) { return arguments; };
  size_t differentiable_results = SIZE_MAX;  // the first ones
  Tangent tangent;                           // without one, forward mode raises
};

// The tangent of an operator that is linear in its one differentiable argument.
Rule::Tangent linear_map(const std::string& op);

void add_rule(torch::Library& library, const std::string& op, Rule rule);

// For a backward operator: the next derivative raises, where it would otherwise be 0.
void refuse_derivative(torch::Library& library, const std::string& op,
                       const std::string& public_name, const std::string& advice = "");

}  // namespace fulmen
