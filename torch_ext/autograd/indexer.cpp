// The gradients of the indexer's scores, lse and losses.
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "torch_ext/autograd/rule.h"
#include "torch_ext/mask_arguments.h"

namespace fulmen {
namespace {

Values of_operands(const Tensors& gradients) {
  return {{"q", gradients[0]}, {"k", gradients[1]}, {"w", gradients[2]}};
}

Values recompute(const std::string& op, const BackwardPass& pass) {
  return of_operands(call_by_name(op + "_backward", pass.saved | Values{{"grad", pass.grads[0]}}));
}

// The loss's arguments, and the gradients that its forward pass computed. With those the teacher
// is not needed, and can be freed.
Values save_loss(Values call, const Tensors& results, const Wanted&) {
  if (!call["save_gradients"].toBool()) return call;
  if (!call.find("target")) call = call.only({"q", "k", "w", "save_gradients"});
  return call.set("dq", results[1]).set("dk", results[2]).set("dw", results[3]);
}

// In place where it may be, which spares a second copy of dq.
Values scale_gradients(const BackwardPass& pass) {
  const Values& saved = pass.saved;
  const Tensor& grad = pass.grads[0];
  if (!pass.is_last_reader || at::areAnyTensorSubclassLike({grad, saved.tensor("dq")})) {
    return of_operands(call_by_name("_scale_saved_gradients", saved | Values{{"grad", grad}}));
  }
  const bool is_one = grad.is_cpu() && grad.item<double>() == 1;  // a GPU would have to be awaited
  // Each is the form in which that device multiplies bf16 by an unrounded factor with no copy.
  const Tensor factor = grad.is_cpu() ? grad : grad.unsqueeze(0);
  const auto scaled = [&](const char* gradient, const char* operand) {
    const Tensor values = saved.tensor(gradient);
    return (is_one ? values : values.mul_(factor)).to(saved.tensor(operand).scalar_type());
  };
  return of_operands({scaled("dq", "q"), scaled("dk", "k"), scaled("dw", "w")});
}

// dI = y·Σp − p is linear in p, so a row's upstream gradient can scale its target.
Values differentiable_target_gradients(const Values& saved, Tensor grad) {
  const MaskArguments mask{saved["indices"].toOptional<Tensor>(),
                           saved["key_range"].toOptional<Tensor>(), saved["causal"].toBool(),
                           saved["block_size"].toInt(), saved["block_start"].toOptional<Tensor>()};
  const Tensor seen = mask.seen_columns(saved.tensor("q"), saved.tensor("k").sym_size(1));
  const Tensor given_weight = saved.tensor("row_weight"), counts = seen.any(-1);
  const Tensor weight =
      (given_weight.defined() ? at::where(counts, given_weight, 0) : counts).to(grad.scalar_type());
  if (saved["reduction"].toStringView() == "mean") {
    const Tensor total = weight.sum();
    grad = grad / at::where(total.eq(0), 1, total);
  }
  grad = grad * weight;
  const Tensor target = at::where(seen, saved.tensor("target"), 0).to(grad.scalar_type());
  const Values given{{"target", target * grad.unsqueeze(-1)},
                     {"lse", call_by_name("_indexer_lse", saved)[0]},
                     {"from_start", false}};
  return of_operands(call_by_name("_kl_gradients", saved | given));
}

Values loss_backward_rule(const std::string& op, const BackwardPass& pass) {
  if (pass.saved.find("target") && c10::GradMode::is_enabled()) {  // create_graph=True
    return differentiable_target_gradients(pass.saved, pass.grads[0]);
  }
  return pass.saved["save_gradients"].toBool() ? scale_gradients(pass) : recompute(op, pass);
}

Values kl_gradients_backward(const BackwardPass& pass) {
  Values arguments = pass.saved;
  const std::pair<const char*, const char*> results[] = {
      {"grad_dq", "q"}, {"grad_dk", "k"}, {"grad_dw", "w"}, {"grad_softmax", "target"}};
  for (size_t i = 0; i < std::size(results); ++i) {
    const auto [name, like] = results[i];
    const Tensor& grad = pass.grads[i];
    arguments.set(name, grad.defined() ? grad : at::zeros_like(pass.saved.tensor(like)));
  }
  const Tensors gradients = call_by_name("_kl_gradients_backward", arguments);
  return of_operands(gradients).set("target", gradients[3]).set("lse", gradients[4]);
}

}  // namespace

TORCH_LIBRARY_IMPL(fulmen, Autograd, library) {
  for (const std::string name : {"indexer_scores", "indexer_lse"}) {
    add_rule(library, "_" + name,
             {name, [=](const auto& pass) { return recompute("_" + name, pass); }});
    refuse_derivative(library, "_" + name + "_backward", name);
  }

  const std::string advice = "; indexer_kl_loss_from_target has one";
  const auto add_loss = [&](const std::string& op, const std::string& name) {
    add_rule(library, op,
             {name, [=](const auto& pass) { return loss_backward_rule(op, pass); }, save_loss, 1});
    refuse_derivative(library, op + "_backward", "indexer_kl_loss", advice);
  };
  add_loss("_indexer_kl_loss", "indexer_kl_loss");
  add_loss("_sharded_kl_loss", "indexer_kl_loss");
  add_loss("_indexer_kl_loss_from_target", "indexer_kl_loss_from_target");
  refuse_derivative(library, "_scale_saved_gradients", "indexer_kl_loss", advice);

  const std::string cann = "dense_lightning_indexer_kl_loss_grad";
  add_rule(library, "_kl_gradients", {cann, kl_gradients_backward});
  refuse_derivative(library, "_kl_gradients_backward", cann,
                    ", and indexer_kl_loss_from_target no third");
}

}  // namespace fulmen
