// The gradients of attention, under any mask, and of merging its results.
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "torch_ext/autograd/rule.h"
#include "torch_ext/merge_attention.h"

namespace fulmen {
namespace {

// Callers may change the results in place, so they are saved without autograd's check.
Values save_attention(Values call, const Tensors& results, const Wanted&) {
  return call.set("out", results[0].variable_data()).set("lse", results[1].variable_data());
}

Values attention_gradients(const BackwardPass& pass) {
  Values call = pass.saved;
  if (pass.results_have_changed) {
    const c10::AutoGradMode no_gradients(false);
    const Tensors results = call_by_name("_attention", call);
    call.set("out", results[0]).set("lse", results[1]);
  }
  const Tensor &grad_out = pass.grads[0], sink = call.tensor("sink");
  call.set("grad_out", grad_out.defined() ? grad_out : at::zeros_like(call.tensor("out")));
  const Tensors gradients =
      call_by_name("_attention_backward", call.set("grad_lse", pass.grads[1]));
  return Values{{"q", gradients[0]}, {"k", gradients[1]}}
      .set("v", call["v_is_k"].toBool() ? Tensor() : gradients[2])
      .set("sink", sink.defined() ? gradients[3].to(sink.scalar_type()) : Tensor());
}

constexpr const char* kBranches[] = {"out_a", "lse_a", "out_b", "lse_b"};

// With create_graph=True, through the formula.
Values differentiable_merge_gradients(const BackwardPass& pass) {
  Tensors all, wanted, results, grads;
  for (const char* name : kBranches) {
    all.push_back(pass.saved.tensor(name).alias());  // one tensor may be two of the arguments
    if (pass.wanted(name)) wanted.push_back(all.back());
  }
  const auto [out, lse] = merge_by_formula(all[0], all[1], all[2], all[3]);
  for (const auto& [result, grad] : {std::pair{out, pass.grads[0]}, {lse, pass.grads[1]}}) {
    if (grad.defined() && result.requires_grad()) results.push_back(result), grads.push_back(grad);
  }
  Values found;
  if (results.empty()) return found;
  const Tensors gradients = torch::autograd::grad(results, wanted, grads, true, true, true);
  auto gradient = gradients.begin();
  for (const char* name : kBranches) {
    if (pass.wanted(name)) found.set(name, *gradient++);
  }
  return found;
}

Values merge_gradients(const BackwardPass& pass) {
  if (c10::GradMode::is_enabled()) return differentiable_merge_gradients(pass);
  const Tensor& grad_out = pass.grads[0];
  Values call = pass.saved, found;
  call.set("grad_out", grad_out.defined() ? grad_out : at::zeros_like(call.tensor("out_a")));
  const Tensors gradients =
      call_by_name("_merge_attention_backward", call.set("grad_lse", pass.grads[1]));
  for (size_t i = 0; i < gradients.size(); ++i) found.set(kBranches[i], gradients[i]);
  return found;
}

}  // namespace

TORCH_LIBRARY_IMPL(fulmen, Autograd, library) {
  const std::string name = "attention or sparse_attention";
  add_rule(library, "_attention", {name, attention_gradients, save_attention});
  refuse_derivative(library, "_attention_backward", name);
  add_rule(library, "_merge_attention", {"merge_attention", merge_gradients});
  refuse_derivative(library, "_merge_attention_backward", "merge_attention");
}

}  // namespace fulmen
