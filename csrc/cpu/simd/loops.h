// Loops over arrays of any length. A body is written once, against `at`, which is a whole vector
// in the loop and a partial one at its end.
#pragma once

#include "csrc/cpu/simd/elements.h"

namespace fulmen::cpu::FULMEN_ISA {

// Both take arrays of any E for which kVectorises<T, E> holds.
template <class T>
struct WholeVector {
  int64_t offset;
  static constexpr int count = kLanes<T>;

  template <class E>
  FULMEN_INLINE Vec<T> load(const E* array) const {
    if constexpr (std::is_same_v<E, T>) {
      return FULMEN_ISA::load(array + offset);
    } else {
      return load_as_float(array + offset);
    }
  }

  template <class E>
  FULMEN_INLINE void store(E* array, Vec<T> v) const {
    if constexpr (std::is_same_v<E, T>) {
      FULMEN_ISA::store(array + offset, v);
    } else {
      store_float_as(array + offset, v);
    }
  }

  FULMEN_INLINE Vec<T> pad(Vec<T> v, T) const { return v; }
};

template <class T>
struct PartialVector {
  int64_t offset;
  int count;  // from 1 to kLanes - 1

  // The lanes past the end are 0.
  template <class E>
  FULMEN_INLINE Vec<T> load(const E* array) const {
    if constexpr (std::is_same_v<E, T>) {
      return load_part<Vec<T>>(array + offset, count);
    } else {
      const auto bits = load_part<HalfWidthVec>(array + offset, count);
      return load_as_float(reinterpret_cast<const E*>(&bits));
    }
  }

  template <class E>
  FULMEN_INLINE void store(E* array, Vec<T> v) const {
    if constexpr (std::is_same_v<E, T>) {
      store_part(array + offset, v, count);
    } else {
      HalfWidthVec bits;
      store_float_as(reinterpret_cast<E*>(&bits), v);
      store_part(array + offset, bits, count);
    }
  }

  FULMEN_INLINE Vec<T> pad(Vec<T> v, T fill) const {
    return lane_numbers<T>() < count ? v : splat(fill);
  }
};

template <class T, class Body>
FULMEN_INLINE void for_each_vector(Span span, Body body) {
  int64_t i = span.begin;
  for (; i + kLanes<T> <= span.end; i += kLanes<T>) body(WholeVector<T>{i});
  if (i < span.end) body(PartialVector<T>{i, static_cast<int>(span.end - i)});
}

template <class T, class Body>
FULMEN_INLINE void for_each_vector(int64_t size, Body body) {
  for_each_vector<T>(Span{0, size}, body);
}

// Sums in two levels, so that the error hardly grows with the length.
template <class T, class Term>
FULMEN_INLINE T sum_over(int64_t size, Term term) {
  constexpr int64_t kRun = 32 * kLanes<T>;
  Vec<T> total{};
  for (int64_t i = 0; i < size; i += kRun) {
    Vec<T> run{}, other{};  // in turns, so that neither is waited for
    for_each_vector<T>(Span{i, std::min(size, i + kRun)}, [&](auto at) {
      const Vec<T> sum = run + at.pad(term(at), 0);
      run = other, other = sum;
    });
    total += run + other;
  }
  return sum_lanes(total);
}

// Passes over NaN; -inf for nothing.
template <class T, class Term>
FULMEN_INLINE T max_over(int64_t size, Term term) {
  Vec<T> best = splat(-kInfinity<T>), other = best;  // in turns, so that neither is waited for
  for_each_vector<T>(size, [&](auto at) {
    const Vec<T> higher = max(at.pad(term(at), -kInfinity<T>), best);
    best = other, other = higher;
  });
  return max_lanes(max(best, other));
}

template <class T>
FULMEN_INLINE void fill(T* array, int64_t size, T value) {
  for_each_vector<T>(size, [&](auto at) { at.store(array, splat(value)); });
}

}  // namespace fulmen::cpu::FULMEN_ISA
