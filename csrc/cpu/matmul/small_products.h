// A large batch of small matrices. Packing one would cost more than multiplying it, so each row of
// the result is one vector, summed straight from the operands.
#pragma once

#include "csrc/cpu/simd/convert.h"

namespace fulmen::cpu::FULMEN_ISA {

inline bool is_batch_of_small(const Product& p) {
  const bool one_dtype = p.a.dtype == p.out.dtype && p.b.dtype == p.out.dtype;
  const bool small = p.m <= kSmallSide && p.k <= kSmallSide && p.n <= kLanes<float>;
  return small && one_dtype && p.batch.size() == 1 && p.batch[0].size >= 64 && p.summed.empty() &&
         !p.rows_are_independent && !p.input && p.alpha == 1 &&
         (p.out.column_stride == 1 || p.n == 1);
}

template <class E>
void small_products_of(const Product& p, Span entries) {
  const Offsets step = p.batch[0].strides;
  const int64_t m = p.m, n = p.n, k = p.k;
  const MatrixView left = p.a, right = p.b;
  const PartialVector<float> part{0, static_cast<int>(n)};
  // Two entries' right operands, so that one's single stores have landed before it is read as
  // vectors.
  alignas(64) float rows[2][kSmallSide][kLanes<float>] = {};
  const auto stage = [&](int64_t entry) {
    const E* b = reinterpret_cast<const E*>(right.data) + entry * step.b;
    for (int64_t d = 0; d < k; ++d) {
      const E* from = b + d * right.row_stride;
      for (int64_t j = 0; j < n; ++j)
        rows[entry % 2][d][j] = static_cast<float>(from[j * right.column_stride]);
    }
  };
  stage(entries.begin);
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
    if (entry + 1 < entries.end) stage(entry + 1);
    const E* a = reinterpret_cast<const E*>(left.data) + entry * step.a;
    E* out = reinterpret_cast<E*>(p.out.data) + entry * step.out;
    for (int64_t first = 0; first < m; first += 4) {
      Vec<float> sums[4] = {};
      for (int64_t d = 0; d < k; ++d) {
        const Vec<float> row = load(rows[entry % 2][d]);
        FULMEN_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int64_t at = std::min(first + i, m - 1) * left.row_stride + d * left.column_stride;
          sums[i] += static_cast<float>(a[at]) * row;
        }
      }
      FULMEN_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (first + i >= m) break;
        E* to = out + (first + i) * p.out.row_stride;
        if constexpr (std::is_same_v<E, float>) {
          n == kLanes<float> ? store(to, sums[i]) : part.store(to, sums[i]);
        } else {
          alignas(64) E rounded[kLanes<float>];
          store_float_as(rounded, sums[i]);
          for (int64_t j = 0; j < n; ++j) to[j] = rounded[j];
        }
      }
    }
  }
}

inline void small_products(const Product& p) {
  const int64_t count = p.batch[0].size, per_task = ceil_div(1 << 17, p.m * (p.k + 4));
  run_tasks(ceil_div(count, per_task), [&](int64_t task, int) {
    with_elements(p.out.row(0), [&](auto* origin) {
      using E = std::remove_pointer_t<decltype(origin)>;
      const Span entries{task * per_task, std::min(count, (task + 1) * per_task)};
      if constexpr (sizeof(E) < 8) small_products_of<E>(p, entries);
    });
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
