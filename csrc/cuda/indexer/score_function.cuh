// What a head makes of q·k before w weighs it, and the range in which its gradient travels.
#pragma once

#include "csrc/cuda/elements.cuh"
#include "csrc/indexer.h"

namespace fulmen::cuda {

// The ReLU, or nothing.
template <class T>
class ScoreFunction {
 public:
  FULMEN_DEVICE explicit ScoreFunction(const Operands& operands)
      : floor_(operands.relu ? 0 : -infinity<T>()) {}

  FULMEN_DEVICE T operator()(T qk) const {
    if constexpr (sizeof(T) == 4) return max_or_nan(floor_, qk);
    return larger(floor_, qk);
  }
  // It is 1 for a NaN.
  FULMEN_DEVICE bool derivative(T qk) const { return !(qk <= floor_); }

 private:
  T floor_;
};

// dI would underflow in fp16, so it is scaled by a power of two on its way to the tensor cores.
template <class E>
inline constexpr bool kNeedsScaling = kDtype<E> == Dtype::kFloat16;

// The power of two that brings `peak` into [2^13, 2^14): fp16 then has room on both sides.
FULMEN_DEVICE int fp16_exponent(float peak) {
  return peak > 0 ? clamp(ilogbf(peak) - 13, -120, 120) : -120;
}

}  // namespace fulmen::cuda
