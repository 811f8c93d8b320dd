// LightningIndexer.forward for one fp32 token of each sequence, on the CPU. In a small model's
// decoding step, dispatching its forty operators takes several times as long as their work.
#pragma once

#include "torch_ext/checks.h"

#define FULMEN_PROJECTION_SCHEMA                                                      \
  "Tensor x, Tensor wq, Tensor wk, Tensor norm_weight, Tensor norm_bias, Tensor ww, " \
  "Tensor? w_bias, Tensor cos, Tensor sin, float eps, bool normalize_input"

namespace fulmen {

// q, k and w.
std::tuple<Tensor, Tensor, Tensor> project_token(const Tensor& x, const Tensor& wq,
                                                 const Tensor& wk, const Tensor& norm_weight,
                                                 const Tensor& norm_bias, const Tensor& ww,
                                                 const OptionalTensor& w_bias, const Tensor& cos,
                                                 const Tensor& sin, double eps,
                                                 bool normalize_input);

}  // namespace fulmen
