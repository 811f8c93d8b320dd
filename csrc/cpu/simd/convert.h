// Moves rows between a tensor, of any float type and stride, and a plain array.
#pragma once

#include "csrc/cpu/simd/loops.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class From, class To>
FULMEN_INLINE void convert(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                           int64_t size) {
  if (from_stride == 1 && to_stride == 1) {
    using T = std::conditional_t<sizeof(From) == 8, From, float>;
    if constexpr (std::is_same_v<From, To> && sizeof(To) == 2) {
      return void(std::memcpy(static_cast<void*>(to), from, 2 * size));
    } else if constexpr (kVectorises<T, From> && kVectorises<T, To>) {
      return for_each_vector<T>(size, [=](auto at) { at.store(to, at.load(from)); });
    }
  }
  for (int64_t i = 0; i < size; ++i) to[i * to_stride] = static_cast<To>(from[i * from_stride]);
}

// Calls body with a pointer of the row's own type.
template <class Body>
FULMEN_INLINE void with_elements(Row row, Body body) {
  switch (row.dtype) {
    case Dtype::kFloat16:
      return body(reinterpret_cast<Half*>(row.data));
    case Dtype::kBFloat16:
      return body(reinterpret_cast<BFloat16*>(row.data));
    case Dtype::kFloat32:
      return body(reinterpret_cast<float*>(row.data));
    default:
      return body(reinterpret_cast<double*>(row.data));
  }
}

// Whether with_vectors<T>() takes the row.
template <class T>
FULMEN_INLINE bool has_vectors(Row row) {
  return row.stride == 1 && (row.dtype == Dtype::kFloat64) == (sizeof(T) == 8);
}

// The same for a row that loads as vectors of T.
template <class T, class Body>
FULMEN_INLINE void with_vectors(Row row, Body body) {
  with_elements(row, [&](auto* data) __attribute__((always_inline)) {
    if constexpr (kVectorises<T, std::remove_pointer_t<decltype(data)>>) body(data);
  });
}

template <class T>
void read_row(Row row, int64_t size, T* to) {
  with_elements(row, [&](const auto* from) { convert(from, row.stride, to, 1, size); });
}

// For rows that lie too far apart for the hardware to foresee.
FULMEN_INLINE void prefetch_row(Row row, int64_t size) {
  if (row.stride != 1) return;
  for (int64_t i = 0; i < size * size_of(row.dtype); i += 64)
    __builtin_prefetch(row.data + i, 0, 2);
  asm volatile("");  // or GCC drops the call to a function that only prefetches
}

template <class T>
void write_row(const T* from, int64_t size, Row row) {
  with_elements(row, [&](auto* to) { convert(from, 1, to, row.stride, size); });
}

template <class T>
FULMEN_INLINE T read_value(Row row, int64_t i) {
  T value{};
  with_elements(row, [&](const auto* from) { value = static_cast<T>(from[i * row.stride]); });
  return value;
}

template <class T>
FULMEN_INLINE void write_value(T value, Row row, int64_t i) {
  with_elements(row, [&](auto* to) { to[i * row.stride] = value; });
}

}  // namespace fulmen::cpu::FULMEN_ISA
