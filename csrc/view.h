// Strided memory as the kernels see it, free of any framework and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FULMEN_HOST_DEVICE __host__ __device__
#else
#define FULMEN_HOST_DEVICE
#endif

namespace fulmen {

enum class Dtype { kAbsent, kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

FULMEN_HOST_DEVICE constexpr int64_t size_of(Dtype dtype) {
  if (dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16) return 2;
  return dtype == Dtype::kFloat32 || dtype == Dtype::kInt32 ? 4 : 8;
}

FULMEN_HOST_DEVICE constexpr int64_t ceil_div(int64_t n, int64_t step) {
  return n / step + (n % step > 0);
}

FULMEN_HOST_DEVICE constexpr int64_t round_up(int64_t n, int64_t step) {
  return ceil_div(n, step) * step;
}

FULMEN_HOST_DEVICE constexpr int64_t clamp(int64_t n, int64_t low, int64_t high) {
  return n < low ? low : (n > high ? high : n);
}

// The half-open interval [begin, end).
struct Span {
  int64_t begin = 0, end = 0;

  FULMEN_HOST_DEVICE int64_t size() const { return end - begin; }
  FULMEN_HOST_DEVICE bool empty() const { return end <= begin; }

  FULMEN_HOST_DEVICE bool contains(int64_t i) const { return i >= begin && i < end; }

  // The smallest span that holds both.
  FULMEN_HOST_DEVICE Span hull(Span other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }

  FULMEN_HOST_DEVICE Span overlap(Span other) const {
    return {clamp(other.begin, begin, end), clamp(other.end, begin, end)};
  }
};

// A tensor's last dimension. Strides count elements.
struct Row {
  char* data;
  Dtype dtype;
  int64_t stride;

  FULMEN_HOST_DEVICE Row from(int64_t i) const {
    return {data + i * stride * size_of(dtype), dtype, stride};
  }

  FULMEN_HOST_DEVICE int64_t integer(int64_t i) const {
    if (dtype == Dtype::kInt32) return reinterpret_cast<const int32_t*>(data)[i * stride];
    return reinterpret_cast<const int64_t*>(data)[i * stride];
  }
};

// Rows under at most three leading dimensions. A default View is an argument left out.
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  int64_t leading[3] = {};
  int64_t stride = 0;

  FULMEN_HOST_DEVICE explicit operator bool() const { return dtype != Dtype::kAbsent; }

  FULMEN_HOST_DEVICE Row row(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    const int64_t offset = i * leading[0] + j * leading[1] + k * leading[2];
    return {data + offset * size_of(dtype), dtype, stride};
  }
};

// Whether every row is contiguous, and begins at a multiple of 16 bytes.
inline bool has_aligned_rows(const View& x) {
  const int64_t bytes = (x.leading[0] | x.leading[1] | x.leading[2]) * size_of(x.dtype);
  return x.stride == 1 && (reinterpret_cast<uintptr_t>(x.data) | bytes) % 16 == 0;
}

}  // namespace fulmen
