// How a private operator is differentiated. One autograd node serves every rule, so each works with
// the library alone, under torch.func and under compiled autograd, and refuses forward mode.
#pragma once

#include <torch/library.h>

#include <functional>

#include "torch_ext/autograd/values.h"

namespace fulmen {

// The tensor arguments whose gradients are wanted.
struct Wanted {
  bool operator()(std::string_view name) const {
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  c10::SmallVector<std::string_view, 5> names;
};

struct BackwardPass {
  Values saved;
  Tensors grads;  // of the results; one that nothing used is undefined
  Wanted wanted;
  bool results_have_changed = false;  // in place, since the forward pass
  bool is_last_reader = false;        // of the saved tensors, and is not being traced
};

struct Rule {
  // Picks what the backward pass needs. Lists of integers count as sizes, which may vary without
  // compiled autograd compiling again.
  using Save = std::function<Values(Values arguments, const Tensors& results, const Wanted&)>;
  // Returns gradients under their arguments' names. Some result has a gradient.
  using Backward = std::function<Values(const BackwardPass&)>;

  std::string public_name;
  Backward backward;
  Save save = [](Values arguments, const Tensors&, const Wanted&) { return arguments; };
  size_t differentiable_results = SIZE_MAX;  // the first ones
};

void add_rule(torch::Library& library, const std::string& op, Rule rule);

// For a backward operator: the next derivative raises, where it would otherwise be 0.
void refuse_derivative(torch::Library& library, const std::string& op,
                       const std::string& public_name, const std::string& advice = "");

}  // namespace fulmen
