#include "torch_ext/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>

#include "csrc/cpu/runtime.h"

namespace fulmen {

bool follows_autocast(const Tensor& tensor) {
  if (c10::impl::tls_is_dispatch_keyset_excluded(c10::autocast_dispatch_keyset)) return false;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device) &&
         tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

at::ScalarType autocast_dtype(const Tensor& tensor) {
  return at::autocast::get_autocast_dtype(tensor.device().type());
}

Tensor autocast_operand(const Tensor& tensor) {
  return follows_autocast(tensor) ? tensor.to(autocast_dtype(tensor)) : tensor;
}

Tensor autocast_fp32(const Tensor& tensor) {
  return follows_autocast(tensor) ? tensor.to(at::kFloat) : tensor;
}

Tensor new_output(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  // Deterministic mode fills what at::empty returns.
  if (!like.is_cpu() || at::globalContext().deterministicAlgorithms())
    return at::empty_symint(sizes, like.options().dtype(dtype));
  Tensor output = at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype);
  cpu::advise_huge_pages(output.data_ptr(), output.nbytes());
  return output;
}

Dtype dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return Dtype::kFloat16;
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kFloat:
      return Dtype::kFloat32;
    case at::kDouble:
      return Dtype::kFloat64;
    case at::kInt:
      return Dtype::kInt32;
    case at::kLong:
      return Dtype::kInt64;
    default:
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", dtype);
  }
}

View view_of(const Tensor& tensor) {
  if (tensor.is_meta()) return {};
  TORCH_INTERNAL_ASSERT(tensor.dim() <= 4, "unchecked rank ", tensor.dim());
  View view{bytes_of(tensor), dtype_of(tensor)};
  for (int64_t d = 0; d + 1 < tensor.dim(); ++d) view.leading[d] = tensor.stride(d);
  view.stride = tensor.dim() > 0 ? tensor.stride(-1) : 1;
  return view;
}

}  // namespace fulmen
