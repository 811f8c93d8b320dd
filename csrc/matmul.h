// A batched matrix product, reduced to the fewest and largest plain ones. Free of any device.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "csrc/view.h"

namespace fulmen {

// A tensor of any rank whose last two dimensions are a matrix. It does not own its arrays.
struct Strided {
  char* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  const int64_t *sizes = nullptr, *strides = nullptr;
  int64_t rank = 0;
};

struct MatrixView {
  char* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  int64_t row_stride = 0, column_stride = 0;

  FULMEN_HOST_DEVICE explicit operator bool() const { return dtype != Dtype::kAbsent; }

  FULMEN_HOST_DEVICE MatrixView shifted(int64_t elements) const {
    return {data + elements * size_of(dtype), dtype, row_stride, column_stride};
  }
  FULMEN_HOST_DEVICE MatrixView at(int64_t row, int64_t column) const {
    return shifted(row * row_stride + column * column_stride);
  }
  FULMEN_HOST_DEVICE MatrixView transposed() const {
    return {data, dtype, column_stride, row_stride};
  }
  FULMEN_HOST_DEVICE Row row(int64_t i) const { return {at(i, 0).data, dtype, column_stride}; }
};

// One number for each of a product's tensors: their strides along a loop, or their offsets in it.
struct Offsets {
  int64_t a = 0, b = 0, input = 0, out = 0;
};

// Takes a digit of that base off the low end of `index`. Most loops here have one round.
inline int64_t take_digit(int64_t& index, int64_t base) {
  if (base == 1) return 0;
  if (index < base) return std::exchange(index, 0);
  const int64_t digit = index % base;
  index /= base;
  return digit;
}

struct Loop {
  int64_t size;
  Offsets strides;

  // Takes this loop's digit off the low end of `index`, and moves `at` by it.
  FULMEN_HOST_DEVICE Offsets take(int64_t& index, Offsets at) const {
    const int64_t i = index % size;
    index /= size;
    return moved(at, i);
  }

  FULMEN_HOST_DEVICE Offsets moved(Offsets at, int64_t i) const {
    return {at.a + i * strides.a, at.b + i * strides.b, at.input + i * strides.input,
            at.out + i * strides.out};
  }
};

// Nested loops, outermost first.
struct Loops : std::vector<Loop> {
  int64_t count() const;

  Offsets offsets(int64_t index) const {
    Offsets at;
    for (auto loop = rbegin(); loop != rend(); ++loop) {
      at = loop->moved(at, take_digit(index, loop->size));
    }
    return at;
  }
};

// For each index of `batch`: out = beta · input + alpha · Σ over `summed` of a[m,k] @ b[k,n].
struct Product {
  int64_t m = 0, n = 0, k = 0;
  MatrixView a, b, input, out;
  Loops batch, summed;
  double alpha = 1, beta = 0;
  bool rows_are_independent = false;  // on the CPU, no row's bits may depend on the other rows

  // The same result, computed as outᵀ = bᵀ @ aᵀ.
  Product transposed() const;
  Product shifted(Offsets by) const;
};

// The batch dimensions of all four broadcast against each other; those in which `out` has size 1
// are summed. Broadcasting becomes a stride of 0, and a loop becomes more rows, more columns or a
// longer inner dimension wherever the strides allow.
Product plan_product(const Strided& a, const Strided& b, const std::optional<Strided>& input,
                     const Strided& out, double alpha, double beta);

// How BLAS would address a matrix: by rows or by columns, `leading` elements apart.
struct BlasLayout {
  bool row_major;
  int64_t leading;
};

// Nothing if it would need a copy. The stride of a size-1 dimension is arbitrary, and is replaced.
std::optional<BlasLayout> blas_layout(MatrixView matrix, int64_t rows, int64_t columns);

// BLAS adds its blocks of the inner dimension one after another, so its error grows beyond this.
constexpr int64_t kLongestBlasDepth = 1 << 14;

// The longest side of an output that counts as small.
constexpr int64_t kSmallSide = 16;

}  // namespace fulmen
