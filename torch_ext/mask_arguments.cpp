#include "torch_ext/mask_arguments.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

namespace fulmen {
namespace {

Tensor count_to(const SymInt& end, const Tensor& like) {
  return at::arange(end, like.options().dtype(at::kLong));
}

}  // namespace

MaskArguments MaskArguments::choose(const Checker& check, const Tensor& q, const Tensor& k,
                                    const OptionalTensor& indices, const OptionalTensor& key_range,
                                    std::optional<bool> causal) {
  check.that(!key_range || !causal.has_value(),
             "only one of key_range and causal should be given, got both");
  const bool unstated = !indices && !key_range && !causal.has_value();
  if (unstated && q.dim() == 4 && k.dim() >= 3) {
    const SymInt queries = q.sym_size(1), keys = k.sym_size(1);
    check.that(queries.sym_le(keys), "key_range or causal should be given for ", queries,
               " queries on ", keys, " keys, as the causal default would leave the first queries ",
               "without a key");
  }
  return {indices, key_range, causal.value_or(unstated)};
}

Mask MaskArguments::checked(const Checker& check, const Tensor& q, const SymInt& keys) const {
  const SymInt batch = q.sym_size(0), queries = q.sym_size(1);
  if (indices) {
    check.shape("indices", *indices, "[B,Sq,K]", {batch, queries, kAny});
    check.integer("indices", *indices);
  }
  if (key_range) {
    check.integer("key_range", *key_range);
    key_range->dim() == 3
        ? check.shape("key_range", *key_range, "[B,Sq,2]", {batch, queries, 2})
        : check.shape("key_range", *key_range, "[B,Sq,2] or [Sq,2]", {queries, 2});
  }
  if (q.is_meta()) return {};
  Mask mask{q.size(0), q.size(1), keys.expect_int(), causal, view_of(key_range)};
  if (key_range && key_range->dim() == 2) {
    std::swap(mask.key_range.leading[0], mask.key_range.leading[1]);  // a batch stride of 0
  }
  if (indices) mask.indices = view_of(indices), mask.slots = indices->size(2);
  return mask;
}

Tensor MaskArguments::ranges(const Tensor& q, const SymInt& keys) const {
  const SymInt queries = q.sym_size(1);
  const auto unclamped = [&] {
    if (key_range) return key_range->to(at::kLong);
    const Tensor row = count_to(queries, q);
    return at::stack({row * 0, row + (causal ? keys - queries + 1 : keys)}, 1);
  };
  return unclamped().clamp(0, keys).expand_symint({q.sym_size(0), queries, 2});
}

Tensor MaskArguments::listed_keys(const Tensor& q, const SymInt& keys) const {
  return at::where(seen_columns(q, keys), indices->to(at::kLong), -1);
}

Tensor MaskArguments::seen_columns(const Tensor& q, const SymInt& keys) const {
  const Tensor key = indices ? *indices : count_to(keys, q), range = ranges(q, keys);
  return key.ge(range.narrow(2, 0, 1)) & key.lt(range.narrow(2, 1, 1));
}

}  // namespace fulmen
