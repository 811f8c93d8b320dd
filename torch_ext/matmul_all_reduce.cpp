// matmul_all_reduce: one chunk of rows is summed over the ranks while the next is multiplied.
#include <ATen/ops/add.h>

#include "torch_ext/dispatch.h"
#include "torch_ext/group.h"
#include "torch_ext/matmul.h"

namespace fulmen {
namespace {

// Ranks may differ in K, so only the result's shape decides. A chunk needs enough rows to be worth
// another pass over x2, and enough elements to be worth another collective. On the CPU the sums
// take the product's cores, so further chunks cost more than they hide.
int64_t chunk_rows(int64_t rows, int64_t columns, bool on_cpu) {
  constexpr int64_t kFewestRows = 512, kFewestElements = 1 << 20, kAlign = 128;
  const int64_t worthwhile = std::min(rows / kFewestRows, rows * columns / kFewestElements);
  return round_up(ceil_div(rows, clamp(worthwhile, 1, on_cpu ? 2 : 4)), kAlign);
}

c10::SymDimVector check_all_reduce(const Checker& check, const Tensor& x1, const Tensor& x2,
                                   const OptionalTensor& bias, const OptionalTensor& residual,
                                   at::ScalarType reduce_dtype) {
  check.that(x1.dim() > 0, "x1 should have shape [...,K], got []");
  check.shape("x2", x2, "[K,N]", {x1.sym_size(-1), kAny});
  check.floating("x1", x1);
  check.dtype("x2", x2, {x1.scalar_type()});
  check.one_of("reduce_dtype", reduce_dtype, {x1.scalar_type(), accumulator_of(x1)});
  c10::SymDimVector shape(x1.sym_sizes().begin(), x1.sym_sizes().end());
  shape.back() = x2.sym_size(1);
  if (bias) {
    check.shape("bias", *bias, "[N]", {shape.back()});
    check.dtype("bias", *bias, {x1.scalar_type()});
  }
  if (residual) {
    bool fits = residual->dim() == x1.dim();
    for (int64_t d = 0; fits && d < x1.dim(); ++d) {
      fits = same(residual->sym_size(d), shape[d]);
    }
    check.that(fits, "residual should have shape [...,N] = ", c10::SymIntArrayRef(shape), ", got ",
               residual->sym_sizes());
    check.dtype("residual", *residual, {x1.scalar_type()});
  }
  return shape;
}

Tensor all_reduce_kernel(const Tensor& x1, const Tensor& x2, const OptionalTensor& bias,
                         const OptionalTensor& residual, GroupName group_name,
                         at::ScalarType reduce_dtype) {
  const Checker check("matmul_all_reduce", "x1", x1);
  const Tensor out = new_output(x1, check_all_reduce(check, x1, x2, bias, residual, reduce_dtype),
                                x1.scalar_type());
  if (x1.is_meta()) return out;
  const Group group(check, "group", group_name);
  if (out.numel() == 0) return out;  // on every rank, as they share the result's shape

  if (group.size() == 1 && !(bias && residual)) {  // there is nothing to overlap, or to sum
    multiply_into(check, out, x1, x2, bias ? bias : residual, 1, 1);
    return out;
  }
  const int64_t columns = out.size(-1), rows = out.numel() / columns;
  const Tensor left = x1.reshape({rows, x1.size(-1)}), result = out.view({rows, columns});
  const OptionalTensor added = residual ? residual->reshape({rows, columns}) : OptionalTensor();
  const Tensor sums =
      reduce_dtype == out.scalar_type() ? result : new_output(x1, {rows, columns}, reduce_dtype);
  const int64_t step = group.size() > 1 ? chunk_rows(rows, columns, x1.is_cpu()) : rows;

  std::vector<std::function<void()>> waits;
  for (int64_t first = 0; first < rows; first += step) {
    const auto chunk = [&](const Tensor& t) { return t.slice(0, first, first + step); };
    OptionalTensor input = added ? chunk(*added) : bias;
    // The product adds one tensor before its one rounding, so these two are joined unrounded.
    if (added && bias) input = at::add(*input, bias->to(accumulator_of(x1)));
    multiply_into(check, chunk(sums), chunk(left), x2, input, input ? 1 : 0, 1);
    if (group.size() > 1) waits.push_back(group.start_all_reduce(chunk(sums)));
  }
  for (const auto& wait : waits) wait();
  if (!sums.is_same(result)) result.copy_(sums);
  return out;
}

// Marks a tensor that every rank holds and uses in its own way, so that its gradient is a sum.
Tensor replicated(const Tensor& x, GroupName) { return x.clone(at::MemoryFormat::Contiguous); }

Tensor matmul_all_reduce(const Tensor& x1, const Tensor& x2, const OptionalTensor& bias,
                         const OptionalTensor& residual, GroupName group,
                         std::optional<at::ScalarType> reduce_dtype) {
  const auto cast = [](const OptionalTensor& t) { return t ? autocast_operand(*t) : t; };
  const Tensor left = autocast_operand(x1);
  return call<all_reduce_kernel>("fulmen::_matmul_all_reduce", left, autocast_operand(x2),
                                 cast(bias), cast(residual), group,
                                 reduce_dtype.value_or(left.scalar_type()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<matmul_all_reduce>(
      library,
      "matmul_all_reduce(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? residual=None, "
      "str? group=None, ScalarType? reduce_dtype=None) -> Tensor");
  define_kernel<all_reduce_kernel>(
      library,
      "_matmul_all_reduce(Tensor x1, Tensor x2, Tensor? bias, Tensor? residual, "
      "str? group, ScalarType reduce_dtype) -> Tensor");
  define_composite<replicated>(library, "_replicated(Tensor x, str? group) -> Tensor");
}

}  // namespace fulmen
