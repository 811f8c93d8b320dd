// Brings tensor rows into the layouts that multiply() takes.
#pragma once

#include "csrc/cpu/tile/transpose.h"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int64_t kRowsAhead = 8;  // of the one being packed, for prefetching

// The words that a row of `elements` takes when rounded up to whole vectors.
template <class Word>
constexpr int64_t padded_words(int64_t elements) {
  return round_up(words_for<Word>(elements), kLanes<Word>);
}

// Between the rows of a block. For long rows, padding keeps them out of each other's cache sets.
template <class T>
int64_t spaced_stride(int64_t columns) {
  return round_up(columns, kLanes<T>) + (columns > 64 ? 64 / sizeof(T) : 0);
}

// A row whose elements run along the depth. A half-filled last word is completed with 0.
template <class Word>
FULMEN_INLINE void read_words(Row row, int64_t elements, Word* to) {
  auto* flat = reinterpret_cast<Element<Word>*>(to);
  read_row(row, elements, flat);
  if (elements % kPerWord<Word>) flat[elements] = Element<Word>(0);
}

// One vector of words from kPerWord vectors that follow each other along the depth.
template <class Word>
FULMEN_INLINE Vec<Word> join_words(const Vec<Accumulator<Word>> (&parts)[kPerWord<Word>]) {
  if constexpr (kPerWord<Word> == 1) {
    return parts[0];
  } else {
    return round_to_bf16(parts[0]) >> 16 | (round_to_bf16(parts[1]) & 0xffff0000);
  }
}

// One word of the depth for each of `columns`, from source(first) and, for pairs, the row after it.
// There are `depth` rows in all.
template <class Word, class Source>
FULMEN_INLINE void pack_across(Source source, int64_t first, int64_t depth, int64_t columns,
                               Strips<Word> to) {
  for (int64_t i = first + kRowsAhead; i < std::min(depth, first + kRowsAhead + kPerWord<Word>);
       ++i) {
    prefetch_row(source(i), columns);
  }
  const Row row = source(first);
  if constexpr (kPerWord<Word> == 1) {
    with_elements(row, [&](const auto* from) {
      int64_t j = 0;
      for (; row.stride == 1 && j + kStrip<Word> <= columns; j += kStrip<Word>) {
        convert(from + j, 1, to.at(0, j), 1, kStrip<Word>);
      }
      for (; j < columns; j += kStrip<Word>) {
        convert(from + j * row.stride, row.stride, to.at(0, j), 1,
                std::min(kStrip<Word>, columns - j));
      }
    });
  } else {
    const auto* low = reinterpret_cast<const BFloat16*>(row.data);
    const auto* high =
        first + 1 < depth ? reinterpret_cast<const BFloat16*>(source(first + 1).data) : nullptr;
    int64_t j = 0;
#ifdef FULMEN_HAS_BF16_DOT
    for (; high && row.stride == 1 && j + kLanes<Word> <= columns; j += kLanes<Word>) {
      store(to.at(0, j), load_pairs(low + j, high + j));
    }
#endif
    for (; j < columns; ++j) {
      *to.at(0, j) = low[j * row.stride].x | (high ? Word{high[j * row.stride].x} << 16 : 0);
    }
  }
}

// Makes source(0) ... source(depth - 1) the rows of `to`, with zeros up to a whole vector.
template <class Word, class Source>
void pack_down(Source source, int64_t depth, int64_t columns, Strips<Word> to) {
  for (int64_t word = 0; word < words_for<Word>(depth); ++word) {
    if (columns % kLanes<Word>) store(to.at(word, columns - columns % kLanes<Word>), Vec<Word>{});
    pack_across(source, word * kPerWord<Word>, depth, columns,
                Strips<Word>{to.at(word, 0), to.stride});
  }
}

// Whether a row is words where it lies. A pair of bf16 may start at an odd element.
template <class Word>
bool is_words(Row row, int64_t elements) {
  const Dtype dtype = kPerWord<Word> == 2 ? Dtype::kBFloat16
                                          : (sizeof(Word) == 4 ? Dtype::kFloat32 : Dtype::kFloat64);
  return row.dtype == dtype && row.stride == 1 && elements % kPerWord<Word> == 0;
}

// Makes source(0) ... source(count - 1), each `depth` elements long, the first columns of `to`,
// and zeroes the others of the last vector.
template <class Word, class Source>
void pack_columns(Source source, int64_t count, int64_t depth, Strips<Word> to) {
  for (int64_t first = 0; first < count; first += kLanes<Word>) {
    read_transposed(FewRows<Word>(source, first, count), depth, {to.at(0, first), to.depth_stride});
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
