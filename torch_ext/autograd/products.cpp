// The gradients of the matrix products, which are _product again.
#include <ATen/ExpandUtils.h>

#include "torch_ext/autograd/rule.h"
#include "torch_ext/matmul.h"
#include "torch_ext/tensors.h"

namespace fulmen {
namespace {

// Each factor is kept only for the other's gradient.
Values save_product(Values call, const Tensors&, const Wanted& wanted) {
  const Tensor a = call.tensor("a"), b = call.tensor("b"), input = call.tensor("input");
  Values saved = call.only({"beta", "alpha"});
  if (wanted("a")) {
    saved.set("b", b).set("a_batch", batch_of(a)).set("a_dtype", a.scalar_type());
  }
  if (wanted("b")) {
    saved.set("a", a).set("b_batch", batch_of(b)).set("b_dtype", b.scalar_type());
    saved.set("b_is_transposed", b.dim() == 2 && TORCH_GUARD_OR_FALSE(b.sym_stride(0).sym_eq(1)) &&
                                     TORCH_GUARD_OR_FALSE(b.sym_stride(1).sym_ne(1)));
  }
  if (wanted("input")) saved.set("shape", input.sym_sizes()).set("dtype", input.scalar_type());
  return saved;
}

Tensor input_gradient(const Tensor& grad, c10::SymIntArrayRef shape, double beta) {
  if (beta == 0) return grad.new_zeros_symint(shape);
  if (beta == 1) return at::sum_to(grad, shape);
  return at::sum_to(grad.to(accumulator_of(grad)), shape).mul(beta);
}

Values product_backward(const BackwardPass& pass) {
  const Values& saved = pass.saved;
  const Tensor &grad = pass.grads[0], a = saved.tensor("a"), b = saved.tensor("b");
  const auto product = [&](const Tensor& left, const Tensor& right, const char* batch,
                           const char* dtype) {
    return call_product(left, right, std::nullopt, 0, saved["alpha"].toScalar(),
                        saved[batch].toSymIntVector(), saved[dtype].toScalarType());
  };
  Values found;
  if (pass.wanted("a")) found.set("a", product(grad, b.mT(), "a_batch", "a_dtype"));
  if (pass.wanted("b")) {
    // A transposed weight's gradient is laid out to match, or autograd would copy it.
    found.set("b", saved["b_is_transposed"].toBool()
                       ? product(grad.mT(), a, "b_batch", "b_dtype").mT()
                       : product(a.mT(), grad, "b_batch", "b_dtype"));
  }
  if (pass.wanted("input")) {
    const double beta = saved["beta"].toScalar().toDouble();
    found.set("input", input_gradient(grad, saved["shape"].toSymIntVector(), beta)
                           .to(saved["dtype"].toScalarType()));
  }
  return found;
}

Values save_all_reduce(Values call, const Tensors&, const Wanted& wanted) {
  return call.only({"group"})
      .set("x1", wanted("x2") ? call["x1"] : IValue())
      .set("x2", wanted("x1") ? call["x2"] : IValue());
}

Tensor as_rows(const Tensor& x) {
  const auto leading = x.sym_sizes().slice(0, x.dim() - 1);
  return x.reshape_symint({c10::multiply_integers(leading), x.sym_size(-1)});
}

// Local, as every rank has the same loss. Only a second derivative communicates.
Values all_reduce_backward(const BackwardPass& pass) {
  const Tensor grad =
      c10::GradMode::is_enabled()
          ? call_by_name("_replicated", pass.saved | Values{{"x", pass.grads[0]}})[0]
          : pass.grads[0];
  const Tensor rows = as_rows(grad);
  const auto product = [&](const Tensor& a, const Tensor& b) {
    return call_product(a, b, std::nullopt, 0, 1, {}, grad.scalar_type());
  };
  Values found{{"residual", grad}};
  if (pass.wanted("bias")) found.set("bias", rows.sum(0));
  if (pass.wanted("x1")) {
    const Tensor x2 = pass.saved.tensor("x2");
    std::vector<SymInt> shape = grad.sym_sizes().vec();
    shape.back() = x2.sym_size(0);
    found.set("x1", product(rows, x2.t()).view_symint(shape));
  }
  // Laid out as a linear layer's weight, which autograd would otherwise copy.
  if (pass.wanted("x2")) found.set("x2", product(rows.t(), as_rows(pass.saved.tensor("x1"))).t());
  return found;
}

// The sum over the ranks, as a product with nothing to multiply.
Values replicated_backward(const BackwardPass& pass) {
  const Tensor& grad = pass.grads[0];
  const Values sum{{"x1", grad.detach().slice(-1, 0, 0)},
                   {"x2", grad.new_empty_symint({0, grad.sym_size(-1)})},
                   {"residual", grad},
                   {"reduce_dtype", grad.scalar_type()}};
  return {{"x", call_by_name("_matmul_all_reduce", pass.saved | sum)[0]}};
}

}  // namespace

TORCH_LIBRARY_IMPL(fulmen, Autograd, library) {
  add_rule(library, "_product", {"matmul or addmm", product_backward, save_product});
  add_rule(library, "_matmul_all_reduce",
           {"matmul_all_reduce", all_reduce_backward, save_all_reduce});
  add_rule(library, "_replicated",
           {"matmul_all_reduce", replicated_backward,
            [](Values call, auto&&...) { return call.only({"group"}); }});
}

}  // namespace fulmen
