#include "torch_ext/seen_keys.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "torch_ext/key_tables.h"

namespace fulmen {

SeenKeys::SeenKeys(const MaskArguments& whole, const Mask& checked, const Tensor& q)
    : mask(whole), kept_{0, checked.keys}, dtype_(q.scalar_type()) {
  const int64_t keys = checked.keys;
  if (whole.indices && checked.queries * checked.slots < keys) {
    const Tensor listed = listed_keys(whole, keys).to(at::kLong);
    gathered_ = listed.flatten(1).clamp_min(0);
    const Tensor places = at::arange(gathered_.size(1), listed.options());
    mask = {at::where(listed.ge(0), places.view(listed.sizes().slice(1)), -1)};
  } else if (!whole.indices && checked.has_own_ranges() && q.is_cpu()) {  // a GPU would be awaited
    kept_ = {};
    for (int64_t row = 0; row < checked.batch * checked.queries; ++row) {
      kept_ = kept_.hull(checked.visible(row / checked.queries, row % checked.queries));
    }
    mask = {{}, whole.ranges(q, keys) - kept_.begin, false, whole.block_size};
    if (kept_.begin == 0 && !whole.block_start) return;
    const Tensor start = whole.block_start
                             ? whole.block_start->to(at::kLong).clamp(keys - INT32_MAX, keys)
                             : at::full({checked.queries}, 0, mask.key_range->options());
    mask.block_start = start - kept_.begin;
  }
}

Tensor SeenKeys::of(const Tensor& cache) const {
  if (!gathered_.defined()) return cache.narrow(1, kept_.begin, kept_.size()).to(dtype_);
  const Tensor entries = at::arange(cache.size(0), gathered_.options()).unsqueeze(1);
  return cache.index({entries, gathered_}).to(dtype_);
}

}  // namespace fulmen
