#include "torch_ext/tensors.h"

#include <ATen/autocast_mode.h>

#include "csrc/cpu/runtime.h"

namespace fulmen {

bool follows_autocast(const Tensor& tensor) {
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
  Tensor output = at::empty_symint(sizes, like.options().dtype(dtype));
  if (output.is_cpu()) cpu::advise_huge_pages(output.data_ptr(), output.nbytes());
  return output;
}

Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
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
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", tensor.scalar_type());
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
