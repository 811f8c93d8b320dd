// Products with rows that lie anywhere in memory. The vectors run along those rows, so nothing is
// transposed, and a row that a tensor already holds as words is not even copied.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

// A register tile is so many rows by kListedColumns vectors.
constexpr int kListedRows = FULMEN_VECTOR_BYTES == 64 ? 6 : 3, kListedColumns = 4;

// Calls body(first row, integral_constant of the height). A last tile of one row is avoided, as it
// would leave the multipliers waiting on their own results.
template <int Height = kListedRows, class Body>
FULMEN_INLINE void for_each_row_tile(int64_t rows, Body body, int64_t first = 0) {
  for (; rows - first >= Height && (Height <= 2 || rows - first != Height + 1); first += Height) {
    body(first, std::integral_constant<int, Height>{});
  }
  if constexpr (Height > 1) {
    if (first < rows) for_each_row_tile<Height - 1>(rows, body, first);
  }
}

template <class Word>
struct NumberedRows {
  Matrix<Word> matrix;
  const int32_t* numbers;
  int32_t bits;  // of a number, that count

  const Word* operator()(int64_t i) const { return matrix[numbers[i] & bits]; }
};

template <class Word>
struct PointedRows {
  const char* const* rows;
  int64_t offset = 0;  // in bytes

  const Word* operator()(int64_t i) const {
    return reinterpret_cast<const Word*>(rows[i] + offset);
  }
};

// Rows that come from memory. The one so far `ahead` is asked for while a row is used: requests in
// one burst would wait for each other, and nothing would be computed meanwhile.
template <class Word>
struct StreamedRows : PointedRows<Word> {
  int64_t ahead;
};

template <class Rows>
FULMEN_INLINE void prefetch_upcoming(const Rows&, int64_t, int64_t) {}

template <class Word>
FULMEN_INLINE void prefetch_upcoming(const StreamedRows<Word>& rows, int64_t i, int64_t column) {
  __builtin_prefetch(rows(i + rows.ahead) + column);
}

// Rows at equal distances, of any type that loads as words.
template <class E>
struct SpacedRows {
  const E* data;
  int64_t stride;

  const E* operator()(int64_t i) const { return data + i * stride; }
};

template <class E>
FULMEN_INLINE void prefetch_upcoming(const SpacedRows<E>& rows, int64_t i, int64_t column) {
  __builtin_prefetch(rows(i + kListedColumns) + column);
}

// One register tile of dot products, of at least one word, for right(i) and the rows after it.
// finish(sums) takes a vector for each product, whose lanes add up to it.
template <int Rows, int Columns, class Word, class Right, class Finish>
FULMEN_INLINE void dot_tile(int64_t words, Matrix<Word> left, Right right, int64_t i,
                            bool prefetches, Finish finish) {
  constexpr int kLinesPerStep = kListedColumns * FULMEN_VECTOR_BYTES / 64;
  decltype(right(i)) others[Columns];
  FULMEN_UNROLL
  for (int c = 0; c < Columns; ++c) others[c] = right(i + c);
  Vec<Accumulator<Word>> sums[Rows][kListedColumns] = {};
  const auto add_step = [&](auto at, bool is_first) __attribute__((always_inline)) {
    Vec<Word> factors[Rows];
    FULMEN_UNROLL
    for (int r = 0; r < Rows; ++r) factors[r] = at.load(left[r]);
    FULMEN_UNROLL
    for (int c = 0; c < Columns; ++c) {
      // Each line is asked for once: the steps that share it take turns among the rows.
      if (c < kLinesPerStep && prefetches) {
        const uint64_t step = static_cast<uint64_t>(at.offset) / kLanes<Word>;
        prefetch_upcoming(right, i + step * kLinesPerStep % kListedColumns + c, at.offset);
      }
      const Vec<Word> other = in_register(at.load(others[c]));
      FULMEN_UNROLL
      for (int r = 0; r < Rows; ++r) {  // adding to -0 takes no instruction
        sums[r][c] =
            multiply_add(factors[r], other, is_first ? -Vec<Accumulator<Word>>{} : sums[r][c]);
      }
    }
  };
  const int rest = static_cast<uint64_t>(words) % kLanes<Word>;
  const int64_t whole = words - rest;
  rest ? add_step(PartialVector<Word>{whole, rest}, true) : add_step(WholeVector<Word>{0}, true);
  for (int64_t d = rest ? 0 : kLanes<Word>; d < whole; d += kLanes<Word>) {
    add_step(WholeVector<Word>{d}, false);
  }
  finish(sums);
}

// Sums across a whole vector are a long chain of instructions, which the next tile would wait
// behind. So a run of tiles, for at most so many rows of `right`, leaves that part to its end.
constexpr int64_t kLongRun = 128;

template <int Rows, class Word>
FULMEN_INLINE void dot_run(int64_t count, int64_t words, Matrix<Word> left,
                           NumberedRows<Word> right, Matrix<float> out) {
  Vec<float> parts[Rows][kLongRun / kListedColumns];
  for (int64_t i = 0; i < count; i += kListedColumns) {
    dot_tile<Rows, kListedColumns>(words, left, right, i, false,
                                   [&](auto& sums) __attribute__((always_inline)) {
                                     FULMEN_UNROLL
                                     for (int r = 0; r < Rows; ++r)
                                       parts[r][i / kListedColumns] = sum_within_fours(sums[r]);
                                   });
  }
  for_each_vector<float>(count, [&](auto at) __attribute__((always_inline)) {
    FULMEN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      at.store(out[r], sum_across_fours(parts[r] + at.offset / kListedColumns));
    }
  });
}

// out[r][i] = left[r] · right(i). `right` and `out` must have room for `count` rounded up to
// kListedColumns.
template <class Word, class Right>
void dot_rows(int64_t rows, int64_t count, int64_t words, Matrix<Word> left, Right right,
              Matrix<Accumulator<Word>> out) {
  for (int64_t r = 0; r < rows && words == 0; ++r) fill<Accumulator<Word>>(out[r], count, 0);
  // A short tile takes no longer than choosing one, so few rows choose once for all of `right`.
  const int64_t step = rows <= kListedRows ? count : kListedColumns;
  for (int64_t begin = 0; begin < count && words > 0; begin += step) {
    for_each_row_tile(rows, [&](int64_t first, auto height) __attribute__((always_inline)) {
      const Matrix<Word> own = left.at(first, 0);
      if constexpr (std::is_same_v<Right, NumberedRows<Word>> && sizeof(Word) == 4) {
        constexpr int64_t kUsual = words_for<Word>(64);
        if (step >= kLongRun / 2 && step <= kLongRun) {  // the usual width gains as a constant
          return words == kUsual
                     ? dot_run<height.value>(count, kUsual, own, right, out.at(first, 0))
                     : dot_run<height.value>(count, words, own, right, out.at(first, 0));
        }
      }
      for (int64_t i = begin; i < begin + step; i += kListedColumns) {
        dot_tile<height.value, kListedColumns>(
            words, own, right, i, first == 0, [&](auto& sums) __attribute__((always_inline)) {
              store_four_sums(sums, [=](int r) { return out[first + r] + i; });
            });
      }
    });
  }
}

// Calls body(at, integral_constant of the vectors from there on) for tiles of `columns`.
template <class Word, class Body>
FULMEN_INLINE void for_each_column_tile(Span columns, Body body) {
  constexpr int64_t kWidth = kListedColumns * kLanes<Word>;
  for (; columns.size() >= kWidth; columns.begin += kWidth) {
    body(WholeVector<Word>{columns.begin}, std::integral_constant<int, kListedColumns>{});
  }
  for_each_vector<Word>(columns, [&](auto at) __attribute__((always_inline)) {
    body(at, std::integral_constant<int, 1>{});
  });
}

// total(r) += Σ_i weights(r)[i · step] · term(i), for i < depth, in `columns`, which the totals
// have in whole vectors. One that is listed twice is added to twice. The totals stay in registers.
template <class Word, class Weights, class Terms, class Totals>
FULMEN_INLINE void add_weighted_rows(int64_t rows, int64_t depth, Weights weights, int64_t step,
                                     Terms term, Span columns, Totals total) {
  constexpr int kWidth = kLanes<Word>;
  for_each_column_tile<Word>(columns, [&](auto part, auto vectors) __attribute__((always_inline)) {
    const int64_t column = part.offset;
    for_each_row_tile(rows, [&](int64_t first, auto height) __attribute__((always_inline)) {
      constexpr int kRows = decltype(height)::value, kVectors = decltype(vectors)::value;
      Vec<Accumulator<Word>> sums[kRows][kVectors] = {};
      const Word* own_weights[kRows];
      FULMEN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        own_weights[r] = weights(first + r);
        FULMEN_UNROLL
        for (int d = 0; d < kVectors * kWidth; d += 64 / sizeof(Word)) {
          __builtin_prefetch(total(first + r) + column + d, 1);
        }
      }
      for (int64_t i = 0, at = 0; i < depth; ++i, at += step) {
        Vec<Word> factors[kRows];
        FULMEN_UNROLL
        for (int r = 0; r < kRows; ++r) factors[r] = splat_at(own_weights[r] + at);
        const auto* row = term(i);
        FULMEN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * kWidth * sizeof *row % 64 == 0) prefetch_upcoming(term, i, column + v * kWidth);
          const Vec<Word> values = in_register(part.load(row + v * kWidth));
          FULMEN_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][v] = multiply_add(factors[r], values, sums[r][v]);
        }
      }
      FULMEN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        auto* to = total(first + r) + column;
        FULMEN_UNROLL
        for (int v = 0; v < kVectors; ++v)
          store(to + v * kWidth, load(to + v * kWidth) + sums[r][v]);
      }
    });
  });
}

// The same for a small depth and whole vectors, where the terms stay in registers instead.
template <class Word, class Weights, class Terms, class Totals>
void add_few_weighted_rows(int64_t rows, int64_t depth, Weights weights, int64_t step, Terms term,
                           Span columns, Totals total) {
  constexpr int kWidth = kLanes<Word>;
  for_each_column_tile<Word>(columns, [&](auto part, auto vectors) __attribute__((always_inline)) {
    const int64_t column = part.offset;
    for_each_row_tile(depth, [&](int64_t first, auto height) __attribute__((always_inline)) {
      constexpr int kDepth = decltype(height)::value, kVectors = decltype(vectors)::value;
      Vec<Word> terms[kDepth][kVectors];
      FULMEN_UNROLL
      for (int i = 0; i < kDepth * kVectors; ++i) {
        terms[i / kVectors][i % kVectors] =
            load(term(first + i / kVectors) + column + i % kVectors * kWidth);
      }
      for (int64_t r = 0; r < rows; ++r) {
        auto* to = total(r) + column;
        Vec<Word> factors[kDepth];
        FULMEN_UNROLL
        for (int i = 0; i < kDepth; ++i) factors[i] = splat_at(weights(r) + (first + i) * step);
        FULMEN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Vec<Accumulator<Word>> sum{};
          FULMEN_UNROLL
          for (int i = 0; i < kDepth; ++i) sum = multiply_add(factors[i], terms[i][v], sum);
          store(to + v * kWidth, load(to + v * kWidth) + sum);
        }
      }
    });
  });
}

// A row as words along itself, with zeros up to a whole vector.
template <class Word>
FULMEN_INLINE void read_padded(Row row, int64_t elements, Word* to) {
  read_words(row, elements, to);
  const int64_t words = words_for<Word>(elements);
  for (int64_t i = words; i < round_up(words, kLanes<Word>); ++i) to[i] = Word{};
}

// Rows `first` and, for pairs, the one after it as one row of words, with zeros up to a whole
// vector. There are `count` rows in all.
template <class Word, class Source>
FULMEN_INLINE void read_across(Source source, int64_t first, int64_t count, int64_t dim, Word* to) {
  if constexpr (kPerWord<Word> == 1) return read_padded(source(first), dim, to);
  pack_across(source, first, count, dim, Strips<Word>{to, kStrip<Word>});
  for (int64_t i = dim; i < round_up(dim, kLanes<Word>); ++i) to[i] = Word{};
}

}  // namespace fulmen::cpu::FULMEN_ISA
