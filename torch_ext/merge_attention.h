#pragma once

#include "torch_ext/checks.h"

namespace fulmen {

std::tuple<Tensor, Tensor> merge_attention(const Tensor& out_a, const Tensor& lse_a,
                                           const Tensor& out_b, const Tensor& lse_b);

// The same in ATen operators, which any derivative sees through.
std::tuple<Tensor, Tensor> merge_by_formula(const Tensor& out_a, const Tensor& lse_a,
                                            const Tensor& out_b, const Tensor& lse_b);

}  // namespace fulmen
