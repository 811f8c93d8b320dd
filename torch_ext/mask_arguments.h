// The arguments that say which keys a query sees, and where they live.
#pragma once

#include "csrc/mask.h"
#include "torch_ext/dispatch.h"

namespace fulmen {

// A selection may have so many more slots than there are keys.
constexpr int64_t kSpareSlots = 1 << 16;

struct MaskArguments {
  // In a front, with the mask's tensors in place. With nothing given the mask is causal, unless
  // that would leave queries without keys.
  MaskArguments with_causal(const Checker& check, const Tensor& q, const Tensor& k,
                            std::optional<bool> given) const;

  // Of keys that are [B,Sk,...], or a pool [pages,page_size,...]. The first is what k's first
  // dimension should be.
  std::optional<SymInt> outer_size(const Tensor& q) const;
  SymInt keys(const Checker& check, const Tensor& k) const;

  // For q [B,Sq,...]. On Meta it only checks. The result refers to this object's tensors.
  Mask checked(const Checker& check, const Tensor& q, const Tensor& k);
  Mask checked(const Checker& check, const Tensor& q, const SymInt& all_keys);  // without pages

  // The mask as tensors, for code that is written in ATen operators. Not for pages.
  Tensor ranges(const Tensor& q, const SymInt& keys) const;        // int64 [B,Sq,2], clamped
  Tensor seen_columns(const Tensor& q, const SymInt& keys) const;  // bool [B,Sq,slots] or [B,Sq,Sk]
  SymInt slots() const { return indices->sym_size(2) * block_size; }

  OptionalTensor indices, key_range;
  bool causal = false;
  int64_t block_size = 1;
  OptionalTensor block_start, page_table, seqused_k, cu_seqlens_q;

 private:
  void check_pages(const Checker& check, const Tensor& q);
};

// Masked<Kernel>::flat is `Kernel` as the dispatcher calls it, with the mask spelled out after its
// three operands.
template <auto Kernel>
struct Masked;

template <class Result, class... Rest,
          Result (*Kernel)(const Tensor&, const Tensor&, const Tensor&, const MaskArguments&,
                           Rest...)>
struct Masked<Kernel> {
  static Result flat(const Tensor& a, const Tensor& b, const Tensor& c,
                     const OptionalTensor& indices, const OptionalTensor& key_range, bool causal,
                     int64_t block_size, const OptionalTensor& block_start,
                     const OptionalTensor& page_table, const OptionalTensor& seqused_k,
                     const OptionalTensor& cu_seqlens_q, Rest... rest) {
    return Kernel(
        a, b, c,
        {indices, key_range, causal, block_size, block_start, page_table, seqused_k, cu_seqlens_q},
        rest...);
  }

  static Result call(const char* name, const Tensor& a, const Tensor& b, const Tensor& c,
                     const MaskArguments& m, Rest... rest) {
    return fulmen::call<&flat>(name, a, b, c, m.indices, m.key_range, m.causal, m.block_size,
                               m.block_start, m.page_table, m.seqused_k, m.cu_seqlens_q, rest...);
  }
};

template <auto Kernel>
void define_masked(torch::Library& library, const std::string& schema) {
  define_kernel<&Masked<Kernel>::flat>(library, schema);
}

}  // namespace fulmen
