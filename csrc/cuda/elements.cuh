// Single elements: conversions, and access to tensors whose dtype is known only at run time.
#pragma once

#include <math.h>

#include "csrc/cuda/ptx.cuh"

namespace fulmen::cuda {

FULMEN_DEVICE float widen(float x) { return x; }
FULMEN_DEVICE double widen(double x) { return x; }

template <class E, class T>
FULMEN_DEVICE E narrow(T x) {
  if constexpr (kDtype<E> == Dtype::kFloat16) {
    return to_half(static_cast<float>(x));
  } else if constexpr (kDtype<E> == Dtype::kBFloat16) {
    return to_bfloat16(static_cast<float>(x));
  } else {
    return static_cast<E>(x);
  }
}

template <class E>
FULMEN_DEVICE E& element(Row row, int64_t i) {
  return reinterpret_cast<E*>(row.data)[i * row.stride];
}

template <class T>
FULMEN_DEVICE T read(Row row, int64_t i) {
  if (row.dtype == Dtype::kFloat32) return element<float>(row, i);
  if (row.dtype == Dtype::kBFloat16) return widen(element<BFloat16>(row, i));
  if (row.dtype == Dtype::kFloat16) return widen(element<Half>(row, i));
  return static_cast<T>(element<double>(row, i));
}

template <class T>
FULMEN_DEVICE void write(Row row, int64_t i, T value) {
  if (row.dtype == Dtype::kFloat32) {
    element<float>(row, i) = narrow<float>(value);
  } else if (row.dtype == Dtype::kBFloat16) {
    element<BFloat16>(row, i) = narrow<BFloat16>(value);
  } else if (row.dtype == Dtype::kFloat16) {
    element<Half>(row, i) = narrow<Half>(value);
  } else {
    element<double>(row, i) = value;
  }
}

// b where either is NaN.
template <class T>
FULMEN_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FULMEN_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FULMEN_DEVICE T infinity() {
  return static_cast<T>(INFINITY);
}

template <class T>
FULMEN_DEVICE bool is_infinite(T x) {
  return x == infinity<T>() || x == -infinity<T>();
}

template <class T>
FULMEN_DEVICE T finite_or_zero(T x) {
  return x == x && !is_infinite(x) ? x : 0;
}

constexpr float kLog2e = 1.44269504f;

// Good to about 2 + 1.2 |x| ulp.
FULMEN_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }

// For operands of type E. The hardware's approximate exp is far more exact than 16 bits are.
template <class E>
FULMEN_DEVICE Accumulator<E> exp_for(Accumulator<E> x) {
  if constexpr (kOnTensorCores<E>) {
    return fast_exp(x);
  } else {
    return exp(x);
  }
}

}  // namespace fulmen::cuda
