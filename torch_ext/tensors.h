// Tensors on their way to a kernel: autocast, allocation, and views.
#pragma once

#include "csrc/view.h"
#include "torch_ext/checks.h"

namespace fulmen {

bool follows_autocast(const Tensor& tensor);
at::ScalarType autocast_dtype(const Tensor& tensor);

// Under autocast, a product's operand takes the active dtype and everything else fp32.
Tensor autocast_operand(const Tensor& tensor);
Tensor autocast_fp32(const Tensor& tensor);

inline at::ScalarType accumulator_of(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Contiguous, uninitialised, and on the device of `like`.
Tensor new_output(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype);

inline Tensor new_output_like(const Tensor& like) {
  return new_output(like, like.sym_sizes(), like.scalar_type());
}

// Asking for a mutable pointer would copy a copy-on-write tensor.
inline char* bytes_of(const Tensor& tensor) {
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
}

Dtype dtype_of(at::ScalarType dtype);
inline Dtype dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

// Of a tensor with at most four dimensions. That of a Meta tensor is absent.
View view_of(const Tensor& tensor);
inline View view_of(const OptionalTensor& tensor) { return tensor ? view_of(*tensor) : View{}; }

}  // namespace fulmen
