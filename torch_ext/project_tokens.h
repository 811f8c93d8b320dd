// LightningIndexer.forward in fp32 on the CPU, without gradients. Dispatching its forty operators
// takes most of a decoding step's projection, and their passes over memory half of a prompt's.
#pragma once

#include "torch_ext/checks.h"

#define FULMEN_PROJECTION_SCHEMA                                                      \
  "Tensor x, Tensor wq, Tensor wk, Tensor norm_weight, Tensor norm_bias, Tensor ww, " \
  "Tensor? w_bias, Tensor cos, Tensor sin, float eps, bool normalize_input"

namespace fulmen {

// q, k and w.
std::tuple<Tensor, Tensor, Tensor> project_tokens(const Tensor& x, const Tensor& wq,
                                                  const Tensor& wk, const Tensor& norm_weight,
                                                  const Tensor& norm_bias, const Tensor& ww,
                                                  const OptionalTensor& w_bias, const Tensor& cos,
                                                  const Tensor& sin, double eps,
                                                  bool normalize_input);

}  // namespace fulmen
