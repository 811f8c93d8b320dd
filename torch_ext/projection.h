// LightningIndexer's projection without gradients: three products, and one kernel for the rest. On
// the CPU a token's bits do not depend on the tokens beside it, so equal tokens have equal keys
// whether they come in a prompt or one at a time.
#pragma once

#include "torch_ext/checks.h"

namespace fulmen {

// q and w. The keys go to their `slots` of the `cache` [pages,page_size,D], or else to the last
// rows of each batch entry's page. Both they and q are rounded to its dtype.
std::tuple<Tensor, Tensor> project_into_cache(const Tensor& x, const OptionalTensor& q_input,
                                              const OptionalTensor& wq, const Tensor& wk,
                                              const Tensor& norm_weight, const Tensor& norm_bias,
                                              const Tensor& ww, const OptionalTensor& w_bias,
                                              const OptionalTensor& cos, const OptionalTensor& sin,
                                              double eps, bool normalize_input, bool interleaved,
                                              const Tensor& cache, const OptionalTensor& slots);

}  // namespace fulmen
