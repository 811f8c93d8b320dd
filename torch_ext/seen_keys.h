// Autocast for a cache. A front would cast all of it, however little the queries see, so without
// gradients it leaves the cast to the private operator, which can look at the mask.
#pragma once

#include "torch_ext/mask_arguments.h"

namespace fulmen {

// Some keys that include all the seen ones, and the mask that counts them.
class SeenKeys {
 public:
  SeenKeys(const MaskArguments& whole, const Mask& checked, const Tensor& q);

  // Those keys of a [B,Sk,...] tensor, in q's dtype.
  Tensor of(const Tensor& cache) const;

  MaskArguments mask;

 private:
  Span kept_;        // of the cache, unless the keys are gathered
  Tensor gathered_;  // [B,n]
  at::ScalarType dtype_;
};

// The cache's shape in another dtype, without memory, for the checks that come before the cast.
inline Tensor stand_in(const Tensor& cache, at::ScalarType dtype) {
  return new_output(cache, {}, cache.is_floating_point() ? dtype : cache.scalar_type())
      .expand_symint(cache.sym_sizes());
}

// A pool of pages is never cast: under autocast, q takes its dtype.
inline Tensor query_for(const MaskArguments& mask, const Tensor& q, const Tensor& k) {
  return mask.page_table && follows_autocast(q) && follows_autocast(k) ? q.to(k.scalar_type())
                                                                       : autocast_operand(q);
}

// Whether autocast would give `cache` another dtype, which is then q's, and nothing needs
// gradients.
template <class... Others>
bool may_cast_later(const Tensor& q, const Tensor& cache, const Others&... others) {
  return follows_autocast(q) && follows_autocast(cache) &&
         cache.scalar_type() != autocast_dtype(cache) && !has_derivative(q) &&
         !has_derivative(cache) && !(has_derivative(others) || ...) && !in_torch_func();
}

}  // namespace fulmen
