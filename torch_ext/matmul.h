// The private operator under matmul and addmm.
#pragma once

#include "torch_ext/checks.h"

namespace fulmen {

inline c10::SymIntArrayRef batch_of(const Tensor& t) {
  return t.sym_sizes().slice(0, std::max<int64_t>(t.dim() - 2, 0));
}

// beta · input + alpha · a @ b in `dtype`, with the batch shape `batch`. Where that has size 1 or
// no dimension, the product is summed.
Tensor call_product(const Tensor& a, const Tensor& b, const OptionalTensor& input,
                    const at::Scalar& beta, const at::Scalar& alpha, c10::SymIntArrayRef batch,
                    at::ScalarType dtype);

// The same below the dispatcher, into a contiguous `out`, on arguments that are already checked.
void multiply_into(const Checker& check, const Tensor& out, const Tensor& a, const Tensor& b,
                   const OptionalTensor& input, double beta, double alpha);

}  // namespace fulmen
