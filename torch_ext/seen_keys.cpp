#include "torch_ext/seen_keys.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

namespace fulmen {

SeenKeys::SeenKeys(const MaskArguments& whole, const Tensor& q, int64_t keys, int64_t block_size)
    : mask(whole), kept{0, keys}, dtype_(q.scalar_type()) {
  if (whole.indices && whole.indices->size(1) * whole.indices->size(2) < keys) {
    const Tensor listed = whole.listed_keys(q, keys);
    gathered_ = listed.flatten(1).clamp_min(0);
    const Tensor places = at::arange(gathered_.size(1), listed.options());
    mask = {at::where(listed.ge(0), places.view(listed.sizes().slice(1)), -1)};
  } else if (!whole.indices && whole.key_range && q.is_cpu()) {  // a GPU would have to be awaited
    const Mask visible = whole.checked(Checker("autocast", "q", q), q, keys);
    kept = {};
    for (int64_t row = 0; row < visible.batch * visible.queries; ++row) {
      kept = kept.hull(visible.visible(row / visible.queries, row % visible.queries));
    }
    kept.begin -= kept.begin % block_size;
    if (kept.begin > 0) mask.key_range = whole.ranges(q, keys) - kept.begin;
  }
}

Tensor SeenKeys::of(const Tensor& cache) const {
  if (!gathered_.defined()) return cache.narrow(1, kept.begin, kept.size()).to(dtype_);
  const Tensor entries = at::arange(cache.size(0), gathered_.options()).unsqueeze(1);
  return cache.index({entries, gathered_}).to(dtype_);
}

}  // namespace fulmen
