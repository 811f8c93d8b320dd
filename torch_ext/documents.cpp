#include "torch_ext/documents.h"

#include "torch_ext/tensors.h"

namespace fulmen {

void check_cu_seqlens(const Checker& check, const char* name, const Tensor& cu_seqlens) {
  check.shape(name, cu_seqlens, "[documents + 1]", {kAny});
  check.integer(name, cu_seqlens);
  check.that(cu_seqlens.sym_size(0).sym_ge(1), name, " should hold at least one offset, got none");
}

Tensor document_offsets(const Checker& check, const char* name, const Tensor& cu_seqlens,
                        int64_t total) {
  if (!cu_seqlens.is_cpu()) return std::get<0>(cu_seqlens.to(at::kLong).clamp(0, total).cummax(0));
  check.that(cu_seqlens.size(0) <= INT32_MAX, name, " should hold fewer than 2^31 offsets, got ",
             cu_seqlens.size(0));
  const Row offsets = view_of(cu_seqlens).row();
  for (int64_t i = 0, count = cu_seqlens.size(0), before = 0; i < count; ++i) {
    const int64_t own = offsets.integer(i);
    check.that(own >= 0 && own <= total, name, " should lie in [0, ", total, "], got ", own,
               " at position ", i);
    check.that(own >= before, name, " should not decrease, got ", own, " after ", before,
               " at position ", i);
    before = own;
  }
  return cu_seqlens;
}

}  // namespace fulmen
