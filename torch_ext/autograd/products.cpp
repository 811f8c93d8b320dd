// The gradients of the matrix products, which are _product again.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros_like.h>

#include "torch_ext/autograd/rule.h"
#include "torch_ext/matmul.h"
#include "torch_ext/tensors.h"

namespace fulmen {
namespace {

// Each factor is kept only for the other's gradient.
Values save_product(Values call, const Tensors&, const Wanted& wanted) {
  const Tensor& b = call["b"].toTensor();
  const bool is_transposed = b.dim() == 2 && is_one(b.sym_stride(0)) && !is_one(b.sym_stride(1));
  return {{"a", wanted("b") ? call["a"] : IValue()},
          {"b", wanted("a") ? call["b"] : IValue()},
          {"beta", call["beta"]},
          {"alpha", call["alpha"]},
          {"has_rows", call["a"].toTensor().dim() > 1},
          {"has_columns", b.dim() > 1},
          {"b_is_transposed", is_transposed}};
}

Tensor input_gradient(const Tensor& grad, c10::SymIntArrayRef shape, double beta) {
  if (beta == 0) return grad.new_zeros_symint(shape);
  if (beta == 1) return at::sum_to(grad, shape);
  return at::sum_to(grad.to(accumulator_of(grad)), shape).mul(beta);
}

Values product_backward(const BackwardPass& pass) {
  const Values& saved = pass.saved;
  const bool has_rows = saved["has_rows"].toBool(), has_columns = saved["has_columns"].toBool();
  const Tensor &grad = pass.grads[0], left = saved.tensor("a"), right = saved.tensor("b");
  const Matrices a{left, has_rows}, b{right, true, has_columns}, g{grad, has_rows, has_columns};
  const at::Scalar alpha = saved["alpha"].toScalar();
  Tensor da, db, d_input;
  if (const Input* of = pass.wanted("a")) {
    da = product_gradient(g, b.transposed(), alpha, of->shape, of->dtype);
  }
  if (const Input* of = pass.wanted("b")) {
    if (saved["b_is_transposed"].toBool()) {  // laid out to match, or autograd would copy it
      db = product_gradient(g.transposed(), a, alpha, {of->shape[1], of->shape[0]}, of->dtype).t();
    } else {
      db = has_columns ? product_gradient(a.transposed(), g, alpha, of->shape, of->dtype)
                       : product_gradient(g.transposed(), a, alpha, of->shape, of->dtype);
    }
  }
  if (const Input* of = pass.wanted("input")) {
    d_input = input_gradient(grad, of->shape, saved["beta"].toScalar().toDouble()).to(of->dtype);
  }
  return {{"a", std::move(da)}, {"b", std::move(db)}, {"input", std::move(d_input)}};
}

// The product is linear in each factor, so each term is the next one's input.
Tensor product_tangent(const Values& call, const Values& tangents, const Tensor& out) {
  const Tensor of_input = tangents.tensor("input");
  Values sum = call | Values{{"input", tangents["input"]}};
  for (const char* factor : {"a", "b"}) {
    if (tangents[factor].isNone()) continue;
    const Tensor so_far = call_by_name("_product", sum | tangents.only({factor}))[0];
    sum.set("input", so_far).set("beta", 1);
  }
  if (!tangents["a"].isNone() || !tangents["b"].isNone()) return sum.tensor("input");
  const double beta = call["beta"].toScalar().toDouble();
  if (beta == 0) return at::zeros_like(out);
  return of_input.to(out.scalar_type()).mul(beta).expand_as(out);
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
  Values found{{"residual", grad}};
  if (pass.wanted("bias")) found.set("bias", rows.sum(0));
  if (pass.wanted("x1")) {
    const Tensor x2 = pass.saved.tensor("x2");
    std::vector<SymInt> shape = grad.sym_sizes().vec();
    shape.back() = x2.sym_size(0);
    found.set("x1", call_product(rows, x2.t()).view_symint(shape));
  }
  // Laid out as a linear layer's weight, which autograd would otherwise copy.
  if (pass.wanted("x2")) {
    found.set("x2", call_product(rows.t(), as_rows(pass.saved.tensor("x1"))).t());
  }
  return found;
}

// One collective, whichever tangents this rank has.
Tensor all_reduce_tangent(const Values& call, const Values& tangents, const Tensor&) {
  const Tensor x1 = call.tensor("x1"), of_x1 = tangents.tensor("x1");
  Values terms = tangents.only({"bias", "residual"});
  if (!tangents["x2"].isNone()) {
    terms.set("residual",
              call_product(x1, tangents.tensor("x2"), tangents["residual"].toOptional<Tensor>()));
  }
  terms.set("x1", of_x1.defined() ? of_x1 : x1.slice(-1, 0, 0));
  if (!of_x1.defined()) terms.set("x2", call.tensor("x2").slice(0, 0, 0));
  return call_by_name("_matmul_all_reduce", call | terms)[0];
}

// The sum over the ranks, as a product with nothing to multiply.
Values replicated_backward(const BackwardPass& pass) {
  const Tensor& grad = pass.grads[0];
  const Values sum{{"x1", grad.detach().slice(-1, 0, 0)},
                   {"x2", grad.new_empty_symint({0, grad.sym_size(-1)})},
                   {"bias", IValue()},
                   {"residual", grad},
                   {"reduce_dtype", grad.scalar_type()}};
  return {{"x", call_by_name("_matmul_all_reduce", pass.saved | sum)[0]}};
}

}  // namespace

TORCH_LIBRARY_IMPL(fulmen, Autograd, library) {
  add_rule(library, "_product",
           {"matmul or addmm", product_backward, save_product, 1, product_tangent});
  add_rule(library, "_matmul_all_reduce",
           {"matmul_all_reduce", all_reduce_backward, save_all_reduce, 1, all_reduce_tangent});
  add_rule(
      library, "_replicated",
      {"matmul_all_reduce", replicated_backward,
       [](Values call, auto&&...) { return call.only({"group"}); }, 1, linear_map("_replicated")});
}

}  // namespace fulmen
