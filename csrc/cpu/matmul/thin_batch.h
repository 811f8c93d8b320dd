// A batch of thin matrices beside one large operand. Taken one at a time, each would have the large
// operand packed, or the large result updated, for only a few columns. So the thin ones are copied
// side by side, which makes one plain product.
#pragma once

#include "csrc/cpu/simd/convert.h"

namespace fulmen::cpu::FULMEN_ISA {

// So many `entries` of rows × columns, as one matrix of rows × (entries · columns).
class SideBySide {
 public:
  SideBySide(MatrixView first, int64_t step, int64_t entries, int64_t rows, int64_t columns)
      : first_(first),
        step_(step),
        entries_(entries),
        rows_(rows),
        columns_(columns),
        memory_{rows, entries, columns, size_of(first.dtype)} {}

  MatrixView view() const { return {memory_.data(), first_.dtype, entries_ * columns_, 1}; }

  MatrixView gather() const {
    copy(first_, step_, view(), columns_);
    return view();
  }

  void scatter() const { copy(view(), columns_, first_, step_); }

 private:
  void copy(MatrixView from, int64_t from_step, MatrixView to, int64_t to_step) const {
    constexpr int64_t kEntries = 16;
    run_tasks(ceil_div(entries_, kEntries), [&](int64_t task, int) {
      const Span entries{task * kEntries, std::min(entries_, (task + 1) * kEntries)};
      with_elements(from.row(0), [=, rows = rows_, columns = columns_](auto* origin) {
        const auto destination = reinterpret_cast<decltype(origin)>(to.data);
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t e = entries.begin; e < entries.end; ++e) {
            copy_row(origin + e * from_step + row * from.row_stride, from.column_stride,
                     destination + e * to_step + row * to.row_stride, to.column_stride, columns);
          }
        }
      });
    });
  }

  template <class E>
  static FULMEN_INLINE void copy_row(const E* from, int64_t from_stride, E* to, int64_t to_stride,
                                     int64_t size) {
    constexpr int64_t kPiece = 16 / sizeof(E);
    int64_t i = 0;
    for (; from_stride == 1 && to_stride == 1 && i + kPiece <= size; i += kPiece) {
      std::memcpy(to + i, from + i, 16);
    }
    for (; i < size; ++i) to[i * to_stride] = from[i * from_stride];
  }

  MatrixView first_;
  int64_t step_, entries_, rows_, columns_;
  Buffer<char> memory_;
};

constexpr int64_t kLargeSide = 64, kThinEntries = 8;

inline bool shares_large_left(const Product& p) {
  return p.batch.size() == 1 && p.summed.empty() && !p.input && p.batch[0].strides.a == 0 &&
         p.batch[0].size >= kThinEntries && p.n <= kSmallSide && std::min(p.m, p.k) >= kLargeSide &&
         !p.rows_are_independent;
}

// The shared operand's gradient.
inline bool sums_thin_products(const Product& p) {
  return p.batch.empty() && p.summed.size() == 1 && p.summed[0].size >= kThinEntries && p.k > 0 &&
         p.k <= kSmallSide && std::min(p.m, p.n) >= kLargeSide;
}

template <class Multiply>
void join_columns(Product p, Multiply multiply_plain) {
  const Loop loop = p.batch[0];
  const SideBySide b(p.b, loop.strides.b, loop.size, p.k, p.n);
  const SideBySide out(p.out, loop.strides.out, loop.size, p.m, p.n);
  p.b = b.gather(), p.out = out.view(), p.n *= loop.size;
  p.batch.clear();
  multiply_plain(p);
  out.scatter();
}

template <class Multiply>
void join_depths(Product p, Multiply multiply_plain) {
  const Loop loop = p.summed[0];
  const SideBySide a(p.a, loop.strides.a, loop.size, p.m, p.k);
  const SideBySide b(p.b.transposed(), loop.strides.b, loop.size, p.n, p.k);
  p.a = a.gather(), p.b = b.gather().transposed(), p.k *= loop.size;
  p.summed.clear();
  multiply_plain(p);
}

}  // namespace fulmen::cpu::FULMEN_ISA
