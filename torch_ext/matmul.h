// The private operator under matmul and addmm.
#pragma once

#include "torch_ext/checks.h"

namespace fulmen {

// A tensor as matrices, without the views that would say so. A vector lacks the rows or the
// columns.
struct Matrices {
  const Tensor& tensor;
  bool has_rows = true, has_columns = true, is_transposed = false;

  Matrices transposed() const { return {tensor, has_rows, has_columns, !is_transposed}; }
};

// alpha · a @ b, summed to an operand's `shape`. That of a vector stands for one row.
Tensor product_gradient(Matrices a, Matrices b, const at::Scalar& alpha, c10::SymIntArrayRef shape,
                        at::ScalarType dtype);

// beta · input + alpha · a @ b in `dtype`, which is a's by default. With a `shape`, the product of
// the matrices is summed wherever that has a size of 1 or no dimension.
Tensor call_product(const Tensor& a, const Tensor& b, const OptionalTensor& input = {},
                    const at::Scalar& beta = 1, const at::Scalar& alpha = 1,
                    std::optional<at::ScalarType> dtype = {},
                    at::OptionalSymIntArrayRef shape = {});

// The same below the dispatcher, into a contiguous `out`, on arguments that are already checked.
void multiply_into(const Checker& check, const Tensor& out, const Tensor& a, const Tensor& b,
                   const OptionalTensor& input, double beta, double alpha);

// out [B,S,N] = x [B,S,K] @ weightᵀ. On the CPU no row's bits depend on the other rows.
void project_into(const Checker& check, const Tensor& out, const Tensor& x, const Tensor& weight);

}  // namespace fulmen
