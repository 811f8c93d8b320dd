#include "torch_ext/flash_attention.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include "torch_ext/backends.h"

namespace fulmen {
namespace {

// It copies 16 bytes at a time, and does not check that it may.
Tensor aligned_copy_of(const Tensor& x) {
  return x.is_contiguous() && has_aligned_rows(view_of(x)) ? x
                                                           : x.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

bool fits_flash_attention(const AttentionParams& p, const Tensor& q) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_flash_attention_forward", "");
  constexpr int64_t kGridLimit = 65535;
  // Its empty rows have an lse of +inf. On sm_86 and sm_89, its backward pass lacks some sizes
  // above 192.
  const bool mask_fits = !p.indices && !p.has_own_ranges() && !p.sink && p.queries <= p.keys;
  const bool size_fits = p.dim == p.value_dim && p.dim % 8 == 0 && (p.dim <= 192 || p.dim == 256);
  return mask_fits && size_fits && size_of(p.q.dtype) == 2 && p.scale > 0 && q.numel() > 0 &&
         p.batch <= kGridLimit && p.heads <= kGridLimit && has_aligned_rows(p.q) &&
         has_aligned_rows(p.k) && has_aligned_rows(p.v) && !Backend(q).is_cpu() &&
         at::globalContext().userEnabledFlashSDP() &&
         op.hasKernelForDispatchKey(q.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
}

// Its causal mask is aligned bottom-right, as ours is.
std::tuple<Tensor, Tensor> flash_attention(const AttentionParams& p, const Tensor& q,
                                           const Tensor& k, const Tensor& v) {
  const auto results = at::_flash_attention_forward(q, k, v, {}, {}, p.queries, p.keys,
                                                    /*dropout_p=*/0, p.causal, false, p.scale);
  return {std::get<0>(results).contiguous(), std::get<1>(results).contiguous()};
}

std::tuple<Tensor, Tensor, Tensor> flash_attention_backward(const AttentionParams& p,
                                                            const Tensor& q, const Tensor& k,
                                                            const Tensor& v, const Tensor& out,
                                                            const Tensor& lse,
                                                            const Tensor& grad_out) {
  const Tensor no_seed = new_output(q, {2}, at::kUInt64);  // it is read only under dropout
  const auto [dq, dk, dv] = at::_flash_attention_backward(
      aligned_copy_of(grad_out), q, k, v, aligned_copy_of(out), lse.contiguous(), {}, {}, p.queries,
      p.keys, /*dropout_p=*/0, p.causal, no_seed, no_seed[0], p.scale);
  return {dq.contiguous(), dk.contiguous(), dv.contiguous()};
}

}  // namespace fulmen
