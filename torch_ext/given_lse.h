// The KL gradient for a given target and a given lse, as a differentiable operator. It serves
// CANN's call, and the second derivative of indexer_kl_loss_from_target.
#pragma once

#include "torch_ext/indexer_call.h"

namespace fulmen {

using GradientsAndSoftmax = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// With `from_start`, column 0 is each row's first visible key, and not key 0.
GradientsAndSoftmax given_lse_kernel(const Tensor& q, const Tensor& k, const Tensor& w,
                                     const MaskArguments& mask, const Tensor& target,
                                     const Tensor& lse, bool from_start, bool relu);

}  // namespace fulmen
