// Loops over arrays of any length. A body is written once, against `at`, which is a whole vector
// in the loop and a partial one at its end.
#pragma once

#include "csrc/cpu/simd/vec.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
struct WholeVector {
  int64_t offset;

  FULMEN_INLINE Vec<T> load(const T* array) const { return FULMEN_ISA::load(array + offset); }
  FULMEN_INLINE void store(T* array, Vec<T> v) const { FULMEN_ISA::store(array + offset, v); }
  FULMEN_INLINE Vec<T> pad(Vec<T> v, T) const { return v; }
};

template <class T>
struct PartialVector {
  int64_t offset;
  int count;

  // The lanes past the end are 0.
  FULMEN_INLINE Vec<T> load(const T* array) const {
#if FULMEN_VECTOR_BYTES == 64
    return Vec<T>(_mm512_maskz_loadu_epi8(byte_mask(), array + offset));
#else
    Vec<T> v{};
    std::memcpy(&v, array + offset, count * sizeof(T));
    return v;
#endif
  }

  FULMEN_INLINE void store(T* array, Vec<T> v) const {
#if FULMEN_VECTOR_BYTES == 64
    _mm512_mask_storeu_epi8(array + offset, byte_mask(), __m512i(v));
#else
    std::memcpy(array + offset, &v, count * sizeof(T));
#endif
  }

  FULMEN_INLINE Vec<T> pad(Vec<T> v, T fill) const {
    return lane_numbers<T>() < count ? v : splat(fill);
  }

  FULMEN_INLINE uint64_t byte_mask() const { return (uint64_t{1} << count * sizeof(T)) - 1; }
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
    Vec<T> run{};
    for_each_vector<T>(Span{i, std::min(size, i + kRun)},
                       [&](auto at) { run += at.pad(term(at), 0); });
    total += run;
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
