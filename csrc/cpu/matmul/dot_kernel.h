// A tile of few rows as dot products, with the vectors running along the inner dimension. Such a
// product is bound by memory, so b is read once, and where it lies if it is stored by columns.
#pragma once

#include "csrc/cpu/matmul/blocks.h"
#include "csrc/cpu/tile/listed_rows.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Value>
class DotKernel {
 public:
  using T = Value;
  static constexpr int64_t kMaxRows = 48, kMaxColumns = 256;
  static constexpr int64_t kRowStep = 1, kColumnStep = kListedColumns;
  static constexpr int64_t kDepth = 128 * kLanes<T>;
  static constexpr bool kWritesWholeVectors = false;

  static double cycles(const Product& p) {
    if (p.m > kSmallSide) return kInfinity<double>;
    const double vectors = ceil_div(p.k, kLanes<T>), pairs = 1.0 * p.m * p.n;
    const double left = p.m * cycles_to_read(p.a, p.m, p.k);
    const double right = is_interleaved(p.a, p.b, p.m, p.n, p.k)
                             ? pairs * 0.03
                             : p.n * cycles_to_read(p.b.transposed(), p.n, p.k);
    return (pairs + 0.3 * p.n) * (vectors / 2 + 2.5 + cycles_to_read(p.out, p.m, p.n)) +
           p.k * (left + right);
  }

  static int64_t scratch_size(int64_t m, int64_t n, int64_t depth) {
    return (m + std::min(n, kStagedColumns)) * spaced_stride<T>(depth);
  }

  DotKernel(const Product& p, int64_t m, int64_t depth, T* scratch)
      : may_reorder_(!p.rows_are_independent),
        a_(scratch),
        b_(scratch + m * spaced_stride<T>(depth)) {}

  void add(MatrixView a, MatrixView b, int64_t m, int64_t n, int64_t depth, Sums<T> c) const {
    const Row column = b.transposed().row(0);
    if (m * n == 1 && may_reorder_ && a.dtype == b.dtype && has_vectors<T>(a.row(0)) &&
        has_vectors<T>(column)) {
      return with_vectors<T>(column, [&](const auto* y) {
        const auto* x = reinterpret_cast<decltype(y)>(a.data);
        const T dot = one_dot(x, y, depth);
        c.to[0][0] = c.from.data ? c.from[0][0] + dot : dot;
      });
    }
    if constexpr (kCanPermute) {
      if (is_interleaved(a, b, m, n, depth) && may_reorder_) {
        const int64_t whole = depth - depth % kPart;
        with_vectors<T>(b.row(0), [&]<class E>(E* right) {
          add_interleaved<E>({reinterpret_cast<E*>(a.data), a.row_stride}, right, m, n, whole, c);
        });
        if (whole == depth) return;
        return add(a.at(0, whole), b.at(whole, 0), m, n, depth - whole, {c.to, c.to});
      }
    }
    const Matrix<T> left = as_rows(a, m, depth, a_);
    // Many rows repay widening b once.
    if (has_vectors<T>(column) && (b.dtype == kDtypeOf<T> || m <= 3 * kListedRows)) {
      return with_vectors<T>(column, [&]<class E>(const E* data) {
        add_dots(left, SpacedRows<E>{data, b.column_stride}, m, n, depth, c);
      });
    }
    for (int64_t j = 0; j < n; j += kStagedColumns) {
      const int64_t count = std::min(kStagedColumns, n - j);
      const Matrix<T> right = as_rows(b.at(0, j).transposed(), count, depth, b_);
      add_dots(left, SpacedRows<T>{right.data, right.stride}, m, count, depth, c.at(0, j));
    }
  }

 private:
  static constexpr bool kCanPermute = std::is_same_v<T, float> && FULMEN_VECTOR_BYTES > 16;
  static constexpr int64_t kStagedColumns = 16;
  static constexpr int64_t kPart = 256;  // of an interleaved depth, which the L1 cache holds

  // Several sums, as one would leave the multipliers waiting on their own results.
  template <class E>
  static T one_dot(const E* x, const E* y, int64_t depth) {
    Vec<T> sums[4] = {};
    const auto add = [&](auto at, int i) { sums[i] += at.load(x) * at.load(y); };
    int64_t d = 0;
    for (; d + 4 * kLanes<T> <= depth; d += 4 * kLanes<T>) {
      FULMEN_UNROLL
      for (int i = 0; i < 4; ++i) add(WholeVector<T>{d + i * kLanes<T>}, i);
    }
    for_each_vector<T>(Span{d, depth}, [&](auto at) { add(at, 0); });
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  template <class E>
  static void add_dots(Matrix<T> a, SpacedRows<E> b, int64_t m, int64_t n, int64_t depth,
                       Sums<T> c) {
    const auto add_columns = [&](Span columns, auto width) __attribute__((always_inline)) {
      // As in dot_rows, few rows choose their tile once.
      const int64_t step = m <= kListedRows ? columns.size() : width.value;
      for (int64_t begin = columns.begin; begin < columns.end; begin += step) {
        for_each_row_tile(m, [&](int64_t first, auto height) __attribute__((always_inline)) {
          for (int64_t j = begin; j < begin + step; j += width.value) {
            Vec<T, kListedColumns> dots[height.value];
            dot_tile<height.value, width.value>(
                depth, a.at(first, 0), b, j, first == 0,
                [&](auto& sums) __attribute__((always_inline)) {
                  store_four_sums(sums, [&](int r) { return reinterpret_cast<T*>(dots + r); });
                });
            FULMEN_UNROLL
            for (int r = 0; r < height.value; ++r) {
              Vec<T, kListedColumns> before{};
              if (c.from.data) std::memcpy(&before, c.from[first + r] + j, width.value * sizeof(T));
              dots[r] += before;
              std::memcpy(c.to[first + r] + j, dots + r, width.value * sizeof(T));
            }
          }
        });
      }
    };
    const int64_t fours = n - n % kListedColumns;
    add_columns({0, fours}, std::integral_constant<int, kListedColumns>{});
    add_columns({fours, n}, std::integral_constant<int, 1>{});
  }

  // Whether b is short rows back to back, which this kernel multiplies as they lie.
  static bool is_interleaved(MatrixView a, MatrixView b, int64_t m, int64_t n, int64_t depth) {
    const bool sized = m <= kSmallSide && n > 1 && n <= kStagedColumns && depth >= kPart;
    return kCanPermute && sized && b.row_stride == n && has_vectors<T>(b.row(0)) &&
           a.column_stride == 1 && a.dtype == b.dtype;
  }

  // A vector of depths takes n vectors of b. Rather than sort those into columns, pass j multiplies
  // the j-th of them by a's elements, permuted to match. The sums are sorted instead.
  template <class E>
  static void add_interleaved(Matrix<E> a, const E* b, int64_t m, int64_t n, int64_t depth,
                              Sums<T> c) {
    NearbyLanes depths[kStagedColumns];  // of each lane: (j · lanes + lane) / n, exactly
    for (int64_t j = 0; j < n; ++j) {
      const auto place =
          __builtin_convertvector(lane_numbers<T>(), Vec<T>) + (j * kLanes<T> + 0.5f);
      depths[j] = NearbyLanes(__builtin_convertvector(place / static_cast<T>(n), Vec<int32_t>));
    }
    alignas(64) T widened[kSmallSide][kPart + 16],
        lane_sums[kSmallSide][(kStagedColumns + 1) * kLanes<T>];
    for (int64_t i = 0; i < m; ++i) fill(lane_sums[i], n * kLanes<T>, T{});
    for (int64_t begin = 0; begin < depth; begin += kPart) {
      Matrix<T> left{widened[0], kPart + 16};
      if constexpr (std::is_same_v<E, T>) left = a.at(0, begin);
      for (int64_t i = 0; i < m && !std::is_same_v<E, T>; ++i) {
        const E* from = a[i] + begin;
        for_each_line<E>([&](int64_t d, bool begins_line) __attribute__((always_inline)) {
          if (begins_line) __builtin_prefetch(from + kDepth + d, 0, 2);
          store(widened[i] + d, load_as_float(from + d));
        });
      }
      for_each_row_tile<6>(m, [&](int64_t first, auto height) {
        for (int64_t j = 0; j < n; ++j) {
          // Each pass prefetches a share of the next piece, so that memory never rests.
          const E* later_a = a[first + j < m ? first + j : first] + begin + kDepth;
          add_pass<height.value>(left.at(first, 0), b + begin * n, later_a, n, j, depths[j],
                                 lane_sums + first);
        }
      });
    }
    for (int64_t i = 0; i < m; ++i) {
      fill(lane_sums[i] + n * kLanes<T>, kLanes<T>, T{});
      for_each_vector<T>(n, [&](auto at) {
        Vec<T> sum{};
        for (int lane = 0; lane < kLanes<T>; ++lane)
          sum += load(lane_sums[i] + lane * n + at.offset);
        c.put(i, at, sum);
      });
    }
  }

  // Calls body(offset, whether it begins a cache line) for each vector of a part.
  template <class E, class Body>
  FULMEN_INLINE static void for_each_line(Body body) {
    constexpr int kLine = 64 / sizeof(E);
    _Pragma("GCC unroll 1") for (int64_t line = 0; line < kPart; line += kLine) {
      FULMEN_UNROLL
      for (int d = 0; d < kLine; d += kLanes<T>) body(line + d, d == 0);
    }
  }

  template <int Rows, class E>
  static void add_pass(Matrix<T> a, const E* b, const E* later_a, int64_t n, int64_t j,
                       const NearbyLanes spread, T (*lane_sums)[(kStagedColumns + 1) * kLanes<T>]) {
    const E *mixed = b + j * kLanes<T>, *later_b = b + kDepth * n + j * kPart;
    Vec<T> sums[Rows] = {};
    for_each_line<E>([&](int64_t d, bool begins_line) __attribute__((always_inline)) {
      if (begins_line && std::is_same_v<E, T>) __builtin_prefetch(later_a + d, 0, 2);
      if (begins_line) __builtin_prefetch(later_b + d, 0, 2);
      const Vec<T> values = load_as_float(mixed);
      mixed += n * kLanes<T>;
      FULMEN_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i] += spread.of(a[i] + d) * values;
    });
    FULMEN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      T* to = lane_sums[i] + j * kLanes<T>;
      store(to, load(to) + sums[i]);
    }
  }

  bool may_reorder_;  // a sum, as suits the shape
  T *a_, *b_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
