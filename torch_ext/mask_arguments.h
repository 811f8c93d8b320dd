// The arguments that say which keys a query sees.
#pragma once

#include "csrc/mask.h"
#include "torch_ext/dispatch.h"

namespace fulmen {

// How a public operator takes them.
#define FULMEN_RANGE_SCHEMA "Tensor? key_range=None, bool? causal=None"
#define FULMEN_MASK_SCHEMA "Tensor? indices=None, " FULMEN_RANGE_SCHEMA

// A private operator takes them after its three operands.
#define FULMEN_PRIVATE_MASK_SCHEMA "Tensor? indices, Tensor? key_range, bool causal"

struct MaskArguments {
  // In a front. With nothing given the mask is causal, unless that would leave queries without keys.
  static MaskArguments choose(const Checker& check, const Tensor& q, const Tensor& k,
                              const OptionalTensor& indices, const OptionalTensor& key_range,
                              std::optional<bool> causal);

  // For q [B,Sq,...]. On Meta it only checks.
  Mask checked(const Checker& check, const Tensor& q, const SymInt& keys) const;

  // The mask as tensors, for code that is written in ATen operators.
  Tensor ranges(const Tensor& q, const SymInt& keys) const;       // int64 [B,Sq,2], clamped
  Tensor listed_keys(const Tensor& q, const SymInt& keys) const;  // int64 [B,Sq,K]; -1 is empty
  Tensor seen_columns(const Tensor& q, const SymInt& keys) const;  // bool [B,Sq,K] or [B,Sq,Sk]

  OptionalTensor indices, key_range;
  bool causal = false;
};

// Masked<Kernel>::flat is `Kernel` as the dispatcher calls it, with the mask spelled out.
template <auto Kernel>
struct Masked;

template <class Result, class... Rest,
          Result (*Kernel)(const Tensor&, const Tensor&, const Tensor&, const MaskArguments&,
                           Rest...)>
struct Masked<Kernel> {
  static Result flat(const Tensor& a, const Tensor& b, const Tensor& c,
                     const OptionalTensor& indices, const OptionalTensor& key_range, bool causal,
                     Rest... rest) {
    return Kernel(a, b, c, {indices, key_range, causal}, rest...);
  }

  static Result call(const char* name, const Tensor& a, const Tensor& b, const Tensor& c,
                     const MaskArguments& mask, Rest... rest) {
    return fulmen::call<&flat>(name, a, b, c, mask.indices, mask.key_range, mask.causal, rest...);
  }
};

template <auto Kernel>
void define_masked(torch::Library& library, const std::string& schema) {
  define_kernel<&Masked<Kernel>::flat>(library, schema);
}

}  // namespace fulmen
