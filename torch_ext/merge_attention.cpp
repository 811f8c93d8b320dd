// merge_attention: one kernel for each pass. Other derivatives come from its formula.
#include "torch_ext/merge_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/where.h>

#include "torch_ext/backends.h"
#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

MergeParams checked_branches(const Checker& check, const Tensor& out_a, const Tensor& lse_a,
                             const Tensor& out_b, const Tensor& lse_b, bool with_views = true) {
  check.shape("out_a", out_a, "[B,Sq,Ha,Dv]", {kAny, kAny, kAny, kAny});
  const SymInt batch = out_a.sym_size(0), queries = out_a.sym_size(1), heads = out_a.sym_size(2);
  check.shape("out_b", out_b, "[B,Sq,Ha,Dv]", {batch, queries, heads, out_a.sym_size(3)});
  check.floating("out_a", out_a);
  check.dtype("out_b", out_b, {out_a.scalar_type()});
  for (const auto& [name, lse] : {std::pair{"lse_a", &lse_a}, {"lse_b", &lse_b}}) {
    check.shape(name, *lse, "[B,Ha,Sq]", {batch, heads, queries});
    check.dtype(name, *lse, {at::kFloat, at::kDouble});
  }
  if (!with_views || out_a.is_meta()) return {};
  return {out_a.size(0),
          out_a.size(1),
          out_a.size(2),
          out_a.size(3),
          {view_of(out_a), view_of(lse_a)},
          {view_of(out_b), view_of(lse_b)}};
}

std::tuple<Tensor, Tensor> merge_kernel(const Tensor& out_a, const Tensor& lse_a,
                                        const Tensor& out_b, const Tensor& lse_b) {
  MergeParams p = checked_branches({"merge_attention", "out_a", out_a}, out_a, lse_a, out_b, lse_b);
  const Tensor out = new_output_like(out_a);
  const Tensor lse = new_output(out_a, lse_a.sym_sizes(), accumulator_of(out_a));
  p.out = view_of(out), p.lse = view_of(lse);
  if (!out.is_meta() && lse.numel() > 0) Backend(out)->merge(p);
  return {out, lse};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> merge_backward(const Tensor& out_a, const Tensor& lse_a,
                                                          const Tensor& out_b, const Tensor& lse_b,
                                                          const Tensor& grad_out,
                                                          const OptionalTensor& grad_lse) {
  const Checker check("merge_attention", "out_a", out_a);
  MergeParams p = checked_branches(check, out_a, lse_a, out_b, lse_b);
  checked_branches(check, out_a, lse_a, grad_out, grad_lse.value_or(lse_b), false);
  const Tensor d_out_a = new_output_like(out_a), d_lse_a = new_output_like(lse_a);
  const Tensor d_out_b = new_output_like(out_b), d_lse_b = new_output_like(lse_b);
  p.a.d_out = view_of(d_out_a), p.a.d_lse = view_of(d_lse_a);
  p.b.d_out = view_of(d_out_b), p.b.d_lse = view_of(d_lse_b);
  p.grad_out = view_of(grad_out), p.grad_lse = view_of(grad_lse);
  if (!out_a.is_meta() && lse_a.numel() > 0) Backend(out_a)->merge(p);
  return {d_out_a, d_lse_a, d_out_b, d_lse_b};
}

}  // namespace

std::tuple<Tensor, Tensor> merge_by_formula(const Tensor& out_a, const Tensor& lse_a,
                                            const Tensor& out_b, const Tensor& lse_b) {
  constexpr double kEmpty = -std::numeric_limits<double>::infinity();
  // FlashAttention gives an empty row +inf.
  const auto logarithm = [&](const Tensor& lse) {
    return at::where(lse.isinf(), kEmpty, lse.to(accumulator_of(out_a)));
  };
  const Tensor a = logarithm(lse_a), b = logarithm(lse_b);
  const Tensor highest = at::maximum(a, b).detach(), is_empty = highest.isinf();
  const Tensor level = at::where(is_empty, 0, highest);
  const Tensor mass_a = (a - level).exp(), mass_b = (b - level).exp();
  const Tensor total = at::where(is_empty, 1, mass_a + mass_b);
  // An empty row's output may hold anything.
  const auto part = [&](const Tensor& out, const Tensor& lse, const Tensor& mass) {
    const auto per_row = [](const Tensor& t) { return t.mT().unsqueeze(-1); };
    return at::where(per_row(lse.isinf()), 0, out) * per_row(mass / total);
  };
  return {(part(out_a, a, mass_a) + part(out_b, b, mass_b)).to(out_a.scalar_type()).contiguous(),
          at::where(is_empty, kEmpty, level + total.log()).contiguous()};
}

std::tuple<Tensor, Tensor> merge_attention(const Tensor& given_a, const Tensor& lse_a,
                                           const Tensor& given_b, const Tensor& lse_b) {
  const Tensor out_a = autocast_operand(given_a), out_b = autocast_operand(given_b);
  const auto has_tangent = [](const Tensor& t) { return t._fw_grad(0).defined(); };
  if (!in_torch_func() &&
      std::ranges::none_of(at::TensorList{out_a, lse_a, out_b, lse_b}, has_tangent)) {
    return call<merge_kernel>("fulmen::_merge_attention", out_a, lse_a, out_b, lse_b);
  }
  checked_branches({"merge_attention", "out_a", out_a}, out_a, lse_a, out_b, lse_b, false);
  return merge_by_formula(out_a, lse_a, out_b, lse_b);
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<merge_attention>(library,
                                "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor "
                                "lse_b) -> (Tensor, Tensor)");
  define_kernel<merge_kernel>(library,
                              "_merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor "
                              "lse_b) -> (Tensor, Tensor)");
  define_kernel<merge_backward>(
      library,
      "_merge_attention_backward(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, "
      "Tensor grad_out, Tensor? grad_lse) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace fulmen
