// merge_attention. It is a few elementwise operators, which autograd and the compiler see through.
#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/where.h>

#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

std::tuple<Tensor, Tensor> merge_attention(const Tensor& given_a, const Tensor& lse_a,
                                           const Tensor& given_b, const Tensor& lse_b) {
  const Tensor out_a = autocast_operand(given_a), out_b = autocast_operand(given_b);
  const Checker check("merge_attention", "out_a", out_a);
  check.shape("out_a", out_a, "[B,Sq,Ha,Dv]", {kAny, kAny, kAny, kAny});
  const SymInt batch = out_a.sym_size(0), queries = out_a.sym_size(1), heads = out_a.sym_size(2);
  check.shape("out_b", out_b, "[B,Sq,Ha,Dv]", {batch, queries, heads, out_a.sym_size(3)});
  check.floating("out_a", out_a);
  check.dtype("out_b", out_b, {out_a.scalar_type()});
  const at::ScalarType wide = accumulator_of(out_a);
  constexpr double kEmpty = -std::numeric_limits<double>::infinity();
  // FlashAttention gives an empty row +inf.
  const auto logarithm = [&](const char* name, const Tensor& lse) {
    check.shape(name, lse, "[B,Ha,Sq]", {batch, heads, queries});
    check.dtype(name, lse, {at::kFloat, at::kDouble});
    return at::where(lse.isinf(), kEmpty, lse.to(wide));
  };
  const Tensor a = logarithm("lse_a", lse_a), b = logarithm("lse_b", lse_b);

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

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<merge_attention>(library,
                                "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor "
                                "lse_b) -> (Tensor, Tensor)");
}

}  // namespace fulmen
