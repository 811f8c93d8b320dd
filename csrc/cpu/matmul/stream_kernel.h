// A few rows against a large matrix that is stored by rows, as in decoding. multiply() would go
// down its columns, so this kernel goes along several of its rows at once. An outer product,
// which is bound by its stores, goes the same way.
#pragma once

#include "csrc/cpu/matmul/blocks.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Value>
class StreamKernel {
 public:
  using T = Value;
  // Long in the direction of b's memory, and short enough in depth to keep the sums accurate.
  static constexpr int64_t kMaxRows = 24, kMaxColumns = 8192 / sizeof(T);
  static constexpr int64_t kRowStep = 1, kColumnStep = 8 * kLanes<T>;
  static constexpr int64_t kDepth = 64;
  static constexpr bool kWritesWholeVectors = false;

  static double cycles(const Product& p) {
    const bool suits = (p.m <= kRowsAtOnce || p.k == 1) && p.n > kStrip<T>;
    if (!suits || !has_vectors<T>(p.b.row(0))) return kInfinity<double>;
    const double vectors = ceil_div(p.n, kLanes<T>);
    const double sums =
        p.k == 1 ? p.m * (vectors + 6) : (p.k + 2) * (p.m + 0.5) * (vectors * 0.6 + 1);
    return sums + p.m * p.n * cycles_to_read(p.out, p.m, p.n);
  }

  static int64_t scratch_size(int64_t, int64_t, int64_t) { return kMaxRows * kDepth; }

  StreamKernel(const Product&, int64_t, int64_t, T* scratch) : a_(scratch) {}

  void add(MatrixView a, MatrixView b, int64_t m, int64_t n, int64_t depth, Sums<T> c) const {
    const Matrix<T> left = as_rows(a, m, depth, a_);
    with_vectors<T>(b.row(0), [&](const auto* data) {
      if (m <= kRowsAtOnce) return add_rows(left, m, data, b.row_stride, n, depth, c);
      for (int64_t i = 0; i < m; ++i) add_streams<1, 1>(left.at(i, 0), data, 0, n, c.at(i, 0));
    });
  }

 private:
  static constexpr int kRowsAtOnce = 4;

  template <int Rows = kRowsAtOnce, class E>
  static void add_rows(Matrix<T> a, int64_t m, const E* b, int64_t stride, int64_t n, int64_t depth,
                       Sums<T> c) {
    if constexpr (Rows > 1) {
      if (m < Rows) return add_rows<Rows - 1>(a, m, b, stride, n, depth, c);
    }
    constexpr int kStreams = 8;
    int64_t d = 0;
    for (; d + kStreams <= depth; d += kStreams, c.from = c.to) {
      add_streams<Rows, kStreams>(a.at(0, d), b + d * stride, stride, n, c);
    }
    for (; d < depth; ++d, c.from = c.to) add_streams<Rows, 1>(a.at(0, d), b + d * stride, 0, n, c);
  }

  template <int Rows, int Streams, class E>
  FULMEN_INLINE static void add_streams(Matrix<T> a, const E* b, int64_t stride, int64_t n,
                                        Sums<T> c) {
    T factors[Rows][Streams];  // a local, which the stores below cannot alias
    FULMEN_UNROLL
    for (int i = 0; i < Rows; ++i) std::memcpy(factors[i], a[i], sizeof factors[i]);
    const auto add_vector = [&](auto at, Sums<T> own) __attribute__((always_inline)) {
      Vec<T> terms[Rows] = {};
      FULMEN_UNROLL
      for (int s = 0; s < Streams; ++s) {
        const Vec<T> row = at.load(b + s * stride);
        FULMEN_UNROLL
        for (int i = 0; i < Rows; ++i) terms[i] += factors[i][s] * row;
      }
      FULMEN_UNROLL
      for (int i = 0; i < Rows; ++i) own.put(i, at, terms[i]);
    };
    if (c.from.data)
      return for_each_vector<T>(n,
                                [&](auto at) __attribute__((always_inline)) { add_vector(at, c); });
    for_each_vector<T>(n,
                       [&](auto at) __attribute__((always_inline)) { add_vector(at, {c.to, {}}); });
  }

  T* a_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
