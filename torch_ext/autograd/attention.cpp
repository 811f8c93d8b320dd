// The gradients of attention, under any mask.
#include <ATen/ops/zeros_like.h>

#include "torch_ext/autograd/rule.h"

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

}  // namespace

TORCH_LIBRARY_IMPL(fulmen, Autograd, library) {
  const std::string name = "attention or sparse_attention";
  add_rule(library, "_attention", {name, attention_gradients, save_attention});
  refuse_derivative(library, "_attention_backward", name);
}

}  // namespace fulmen
