// The one matrix product under every CPU kernel.
//
// Operands are made of *words*: one fp32, one fp64, or two bf16 that are neighbours along the
// depth (the inner dimension), which is what the dot-product instruction takes. The left operand
// has any strides. The right one is cut into *strips* of kStrip columns, which packing makes
// [depth][kStrip] each.
#pragma once

#include "csrc/cpu/simd/convert.h"

namespace fulmen::cpu::FULMEN_ISA {

using Bf16Pair = uint32_t;

template <class Word>
constexpr int kPerWord = std::is_same_v<Word, Bf16Pair> ? 2 : 1;

template <class Word>
using Element = std::conditional_t<kPerWord<Word> == 2, BFloat16, Word>;

template <class Word>
using Accumulator = std::conditional_t<kPerWord<Word> == 2, float, Word>;

template <class Word>
constexpr int64_t words_for(int64_t elements) {
  return ceil_div(elements, kPerWord<Word>);
}

// Calls body(Word{}) with the fastest word that holds `dtype` exactly and sums in T.
template <class T, class Body>
void with_word([[maybe_unused]] Dtype dtype, Body body) {
#ifdef FULMEN_HAS_BF16_DOT
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::kBFloat16) return body(Bf16Pair{});
  }
#endif
  body(T{});
}

// The accumulators take three quarters of the registers.
constexpr int kRegisterRows = 6;
constexpr int kRegisterVectors = FULMEN_VECTOR_BYTES == 64 ? 4 : 2;

template <class Word>
constexpr int64_t kStrip = kRegisterVectors * kLanes<Word>;

// A strip of this depth stays in the L1 cache while the rows go by.
constexpr int64_t kMaxDepth = FULMEN_VECTOR_BYTES == 64 ? 128 : 256;

template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix at(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

template <class Word>
struct Left {
  const Word* data;
  int64_t row_stride, depth_stride;

  Left(const Word* data, int64_t row_stride, int64_t depth_stride)
      : data(data), row_stride(row_stride), depth_stride(depth_stride) {}
  Left(Matrix<Word> rows) : Left(rows.data, rows.stride, 1) {}

  Left transposed() const { return {data, depth_stride, row_stride}; }
  const Word* at(int64_t row, int64_t depth) const {
    return data + row * row_stride + depth * depth_stride;
  }
};

template <class Word>
struct Strips {
  Word* data;
  int64_t stride;                       // from one strip to the next
  int64_t depth_stride = kStrip<Word>;  // more, for a matrix that is not packed

  static Strips of(Matrix<Word> rows) { return {rows.data, kStrip<Word>, rows.stride}; }

  Word* at(int64_t depth, int64_t column) const {
    const auto index = static_cast<uint64_t>(column);  // so that the division is a shift
    return data + index / kStrip<Word> * stride + depth * depth_stride + index % kStrip<Word>;
  }
};

// Where a product goes, and what is added to it there. `from` may be absent, or `to` itself.
template <class T>
struct Sums {
  Matrix<T> to, from;

  Sums at(int64_t row, int64_t column) const {
    return {to.at(row, column), from.data ? from.at(row, column) : from};
  }

  template <class At>
  FULMEN_INLINE void put(int64_t row, At at, Vec<T> product) const {
    at.store(to[row], from.data ? at.load(from[row]) + product : product);
  }
};

template <class Word>
FULMEN_INLINE Vec<Word> splat_at(const Word* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return splat(word);
}

template <class V>
FULMEN_INLINE V multiply_add(V a, V b, V sum) {
  return sum + a * b;
}

#ifdef FULMEN_HAS_BF16_DOT
FULMEN_INLINE Vec<float> multiply_add(Vec<Bf16Pair> a, Vec<Bf16Pair> b, Vec<float> sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

// Register tiles of one shape, side by side or below each other.
template <class Word>
struct RegisterTiles {
  int64_t count, depth;
  bool side_by_side;
  int last_lanes;  // of a ragged tile's last vector
  Left<Word> a;
  Strips<Word> b;
  Sums<Accumulator<Word>> c;
};

template <class Word, int Rows, int Vectors, bool Ragged>
void multiply_registers(const RegisterTiles<Word>& tiles) {
  using T = Accumulator<Word>;
  constexpr int kWidth = kLanes<Word>, kLinesPerStep = ceil_div(kStrip<Word> * sizeof(Word), 64);
  auto [count, depth, side_by_side, last_lanes, a, b, c] = tiles;
  // The tiles take turns to prefetch the next strip. Packed strips follow each other in memory.
  const int64_t ahead = (b.depth_stride == kStrip<Word> ? depth : 1) * kStrip<Word> * sizeof(Word);
  for (uint64_t tile = 0; tile < static_cast<uint64_t>(count); ++tile) {
    Vec<T> sums[Rows][Vectors] = {};
    const Word *a_rows[Rows], *strip = b.data;
    FULMEN_UNROLL
    for (int r = 0; r < Rows; ++r) a_rows[r] = a.at(r, 0);
    const uintptr_t upcoming = ahead + tile % kLinesPerStep * 64;
    for (int64_t left = depth, i = 0; left > 0; --left, i += a.depth_stride) {
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(strip) + upcoming), 0,
                         2);
      Vec<Word> columns[Vectors];
      FULMEN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        columns[v] = Ragged && v + 1 == Vectors
                         ? load_part<Vec<Word>>(strip + v * kWidth, last_lanes)
                         : load(strip + v * kWidth);
      }
      FULMEN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<Word> factor = splat_at(a_rows[r] + i);
        FULMEN_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, columns[v], sums[r][v]);
      }
      strip += b.depth_stride;
    }
    // Adding c last keeps long sums blocked, and keeps its load off the critical path.
    const auto put_all = [&, last = last_lanes](Sums<T> own) __attribute__((always_inline)) {
      FULMEN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors;
        Ragged&& v + 1 == Vectors ? own.put(r, PartialVector<T>{v * kWidth, last}, sums[r][v])
                                  : own.put(r, WholeVector<T>{v * kWidth}, sums[r][v]);
      }
    };
    c.from.data ? put_all(c) : put_all({c.to, {}});
    if (side_by_side) {
      b.data += b.stride, c = c.at(0, kStrip<Word>);
    } else {
      a.data = a.at(Rows, 0), c = c.at(Rows, 0);
    }
  }
}

// `columns` are at most a strip.
template <class Word, int... I>
FULMEN_INLINE auto register_kernel(int64_t rows, uint64_t columns,
                                   std::integer_sequence<int, I...>) {
  // Pairs are always packed, and so have room for whole vectors.
  static constexpr decltype(&multiply_registers<Word, 1, 1, false>) kKernels[] = {
      multiply_registers < Word, I / 2 / kRegisterVectors + 1, I / 2 % kRegisterVectors + 1,
      I % 2 && kPerWord<Word> == 1 > ...};
  const int64_t vectors = (columns - 1) / kLanes<Word>;
  return kKernels[((rows - 1) * kRegisterVectors + vectors) * 2 + (columns % kLanes<Word> != 0)];
}

// c = a[rows][depth] · b[depth][columns]. The depth counts words. Of single values it reads and
// writes no further column.
template <class Word>
void multiply(int64_t rows, int64_t columns, int64_t depth, Left<Word> a, Strips<Word> b,
              Sums<Accumulator<Word>> c) {
  constexpr auto kShapes = std::make_integer_sequence<int, 2 * kRegisterRows * kRegisterVectors>{};
  constexpr int64_t kWidth = kStrip<Word>;
  const auto run = [&](Span own_rows, Span own_columns, Span steps, int64_t count, bool across) {
    Sums<Accumulator<Word>> own = c.at(own_rows.begin, own_columns.begin);
    if (steps.begin > 0) own.from = own.to;
    register_kernel<Word>(own_rows.size(), own_columns.size(), kShapes)(
        {count,
         steps.size(),
         across,
         static_cast<int>(own_columns.size() % kLanes<Word>),
         {a.at(own_rows.begin, steps.begin), a.row_stride, a.depth_stride},
         {b.at(steps.begin, own_columns.begin), b.stride, b.depth_stride},
         own});
  };
  // One or two rows alone would leave the multipliers waiting on their own results.
  const int64_t rest = rows % kRegisterRows;
  const int64_t whole = rows - rest - (rest > 0 && rest <= 2 && rows > 2 ? kRegisterRows : 0);
  const int64_t middle = rows - whole > kRegisterRows ? whole + 4 : rows;
  // A small b stays in the L1 cache whole, so that c can be written row by row.
  if (columns >= 4 * kWidth && depth * columns <= kMaxDepth * kWidth) {
    const int64_t strips = columns / kWidth;
    for (Span own; own.end < rows;) {
      own = {own.end,
             own.end < whole ? own.end + kRegisterRows : (own.end < middle ? middle : rows)};
      run(own, {0, kWidth}, {0, depth}, strips, true);
      if (columns % kWidth) run(own, {strips * kWidth, columns}, {0, depth}, 1, true);
    }
    return;
  }
  const int64_t per_piece =
      depth <= kMaxDepth ? depth : ceil_div(depth, ceil_div(depth, kMaxDepth));
  for (int64_t column = 0; column < columns; column += kWidth) {
    const Span strip{column, std::min(columns, column + kWidth)};
    Span steps;
    do {
      steps = {steps.end, std::min(depth, steps.end + per_piece)};
      if (whole > 0) run({0, kRegisterRows}, strip, steps, whole / kRegisterRows, false);
      if (middle > whole) run({whole, middle}, strip, steps, 1, false);
      if (rows > middle) run({middle, rows}, strip, steps, 1, false);
    } while (steps.end < depth);
  }
}

// The same in whole vectors, which b and c must have room for, added to c if `accumulate`.
template <class Word>
FULMEN_INLINE void multiply(int64_t rows, int64_t columns, int64_t depth, Left<Word> a,
                            Strips<Word> b, Matrix<Accumulator<Word>> c, bool accumulate) {
  multiply(rows, round_up(columns, kLanes<Word>), depth, a, b,
           {c, {accumulate ? c.data : nullptr, c.stride}});
}

}  // namespace fulmen::cpu::FULMEN_ISA
