// A tile of any size through multiply(). An operand is packed, a piece at a time, only if it is
// used often enough to repay that. Otherwise it is read where it lies, or just widened.
#pragma once

#include "csrc/cpu/matmul/blocks.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class TileKernel {
 public:
  using T = Accumulator<Word>;
  // The sums and both packed pieces share the L2 cache.
  static constexpr int64_t kMaxRows = 264, kMaxColumns = 2048 / sizeof(T);
  static constexpr int64_t kRowStep = kRegisterRows, kColumnStep = kStrip<Word>;
  static constexpr int64_t kDepth = 128 * kPerWord<Word>;
  static constexpr bool kWritesWholeVectors = kPerWord<Word> == 2;

  // Roughly, for one entry of a batch. A register tile waits four cycles for its own sums.
  static double cycles(const Product& p) {
    const double vectors = ceil_div(p.n, kLanes<T>), strips = ceil_div(p.n, kStrip<T>);
    const double step = std::max(p.m * vectors / 2, 4 * ceil_div(p.m, kRegisterRows) * strips);
    const double left = runs_down_columns(p.a, p.m) ? p.m * 0.1 : 0;
    return p.k * (step + left + p.n * cycles_to_read(p.b, p.k, p.n)) +
           p.m * (2 * vectors + p.n * cycles_to_read(p.out, p.m, p.n));
  }

  static int64_t scratch_size(int64_t m, int64_t n, int64_t depth) {
    return left_size(m, depth) + depth * (spaced_stride<T>(n) + kStrip<Word>)+staging_size(m);
  }

  // For tiles and pieces up to these sizes.
  TileKernel(const Product&, int64_t m, int64_t depth, T* scratch)
      : staging_(reinterpret_cast<Word*>(scratch)),
        a_(staging_ + staging_size(m)),
        b_(a_ + left_size(m, depth)) {}

  void add(MatrixView a, MatrixView b, int64_t m, int64_t n, int64_t depth, Sums<T> c) const {
    multiply(m, n, words_for<Word>(depth), left(a, m, n, depth), right(b, m, n, depth), c);
  }

 private:
  // Up to so many rows or columns, a product uses the other operand's elements only a few times.
  static constexpr int64_t kFewRows = 8 * kRegisterRows, kFewColumns = 4 * kStrip<Word>;

  static int64_t left_size(int64_t m, int64_t depth) {
    return std::max(m * spaced_stride<T>(depth), depth * spaced_stride<T>(m));
  }
  static int64_t staging_size(int64_t m) {
    return kPerWord<Word> == 2 ? kLanes<Word> * round_up(m, kStrip<Word>) : 0;
  }

  Left<Word> left(MatrixView a, int64_t m, int64_t n, int64_t depth) const {
    const Matrix<Word> packed{a_, spaced_stride<T>(words_for<Word>(depth))};
    if constexpr (kPerWord<Word> == 2) {
      pack_pairs(a, m, depth, packed);
    } else if (n <= kFewColumns || std::max(a.row_stride, a.column_stride) <= 2 * kDepth) {
      if (!runs_down_columns(a, m)) return as_rows(a, m, depth, a_);
      return Left<T>(as_rows(a.transposed(), depth, m, a_)).transposed();
    } else {
      read_block(a, m, depth, packed);
    }
    return packed;
  }

  void pack_pairs(MatrixView a, int64_t m, int64_t depth, Matrix<Word> to) const {
    if (!runs_down_columns(a, m)) {
      for (int64_t i = 0; i < m; ++i) {
        prefetch_row(a.row(i + kRowsAhead), depth);
        read_words(a.row(i), depth, to[i]);
      }
      return;
    }
    const Matrix<Word> staged{staging_, round_up(m, kStrip<Word>)};
    for (int64_t first = 0; first < words_for<Word>(depth); first += kLanes<Word>) {
      const int64_t count = std::min<int64_t>(kLanes<Word>, words_for<Word>(depth) - first);
      for (int64_t i = 0; i < count; ++i) {
        pack_across([&](int64_t d) { return a.transposed().row(d); }, (first + i) * kPerWord<Word>,
                    depth, m, Strips<Word>{staged[i], kStrip<Word>});
      }
      transpose(staged, count, m, to.at(0, first));
    }
  }

  Strips<Word> right(MatrixView b, int64_t m, int64_t n, int64_t depth) const {
    const Strips<Word> packed{b_, words_for<Word>(depth) * kStrip<Word>};
    if (runs_down_columns(b, depth) && n > 1) {
      pack_columns([&](int64_t j) { return b.transposed().row(j); }, n, depth, packed);
      return packed;
    }
    if constexpr (kPerWord<Word> == 1) {
      if (m <= kFewRows || b.row_stride <= kFewColumns) {
        return Strips<T>::of(as_rows(b, depth, n, b_));
      }
    }
    pack_down([&](int64_t d) { return b.row(d); }, depth, n, packed);
    return packed;
  }

  Word *staging_, *a_, *b_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
