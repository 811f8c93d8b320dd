// Transposes matrices in squares of one vector's lanes.
#pragma once

#include "csrc/cpu/tile/multiply.h"

namespace fulmen::cpu::FULMEN_ISA {

// Within each 16 bytes, which hold `Group` lanes, one half of a and of b, alternating.
template <int Half, int Group>
struct InterleavedInGroups {
  static constexpr int lane(int i, int count) {
    return i / Group * Group + Half * Group / 2 + i % Group / 2 + i % 2 * count;
  }
};

// Each shuffle is one instruction, and only the last rounds cross the groups.
template <class V>
FULMEN_INLINE void transpose_square(V (&square)[kLanes<Lane<V>>]) {
  constexpr int kSide = kLanes<Lane<V>>, kGroup = 16 / sizeof(Lane<V>), kGroups = kSide / kGroup;
  V next[kSide];
  FULMEN_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    FULMEN_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      if (round < kGroup) {
        const int first = i / (kGroup / 2) * kGroup, j = i % (kGroup / 2);
        const V a = square[first + j], b = square[first + j + kGroup / 2];
        next[first + 2 * j] = shuffle<InterleavedInGroups<0, kGroup>>(a, b);
        next[first + 2 * j + 1] = shuffle<InterleavedInGroups<1, kGroup>>(a, b);
      } else {
        const int group = i / kGroup, j = i % kGroup;
        const V a = square[2 * group * kGroup + j], b = square[(2 * group + 1) * kGroup + j];
        next[group * kGroup + j] = shuffle<EveryOtherGroup<0, kGroup>>(a, b);
        next[(group + kGroups / 2) * kGroup + j] = shuffle<EveryOtherGroup<1, kGroup>>(a, b);
      }
    }
    FULMEN_UNROLL
    for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
}

// Calls put(column, its values in the rows) for each of the `size` columns of one vector's worth of
// rows. get(row, at) loads a part of a row.
template <class T, class Get, class Put>
FULMEN_INLINE void for_each_column(int64_t size, Get get, Put put) {
  for_each_vector<T>(size, [&](auto at) __attribute__((always_inline)) {
    Vec<T> square[kLanes<T>];
    FULMEN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) square[i] = get(i, at);
    transpose_square(square);
    FULMEN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < at.count) put(at.offset + i, square[i]);
    }
  });
}

// to[column][row] = from[row][column]. Both must have room for `rows` rounded up to whole vectors.
template <class T>
void transpose(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t first = 0; first < rows; first += kLanes<T>) {
    for_each_column<T>(
        columns, [=](int i, auto at) { return at.load(from[first + i]); },
        [=](int64_t column, Vec<T> values) { store(to[column] + first, values); });
  }
}

// At most one vector's worth of a tensor's rows.
template <class Word>
struct FewRows {
  Row first;
  int count;
  const char* starts[kLanes<Word>];

  template <class Source>
  FewRows(Source source, int64_t begin, int64_t end)
      : first(source(begin)), count(std::min<int64_t>(kLanes<Word>, end - begin)) {
    for (int i = 0; i < kLanes<Word>; ++i)
      starts[i] = i < count ? source(begin + i).data : first.data;
  }
};

// to[word][i] = that word of row i, and 0 for the rows that are missing.
template <class Word>
void read_transposed(const FewRows<Word>& rows, int64_t elements, Matrix<Word> to) {
  const auto is_row = lane_numbers<Word>() < rows.count;
  const auto put = [=](int64_t word, Vec<Word> values) {
    store(to[word], is_row ? values : Vec<Word>{});
  };
  const auto read_as = [&](auto* type) {
    const auto get = [&](int i, auto at) {
      return at.load(reinterpret_cast<decltype(type)>(const_cast<char*>(rows.starts[i])));
    };
    for_each_column<Word>(elements / kPerWord<Word>, get, put);
  };
  int64_t done = 0;
  if (has_vectors<Accumulator<Word>>(rows.first)) {
    if constexpr (kPerWord<Word> == 2) {
      read_as(to.data);
    } else {
      with_vectors<Word>(rows.first, read_as);
    }
    done = elements - elements % kPerWord<Word>;
  }
  for (int64_t d = done; d < elements; ++d) {
    auto* own = reinterpret_cast<Element<Word>*>(to[d / kPerWord<Word>]) + d % kPerWord<Word>;
    if (d % kPerWord<Word> == 0) store(own, Vec<Word>{});
    for (int i = 0; i < rows.count; ++i) {
      const Row row{const_cast<char*>(rows.starts[i]), rows.first.dtype, rows.first.stride};
      const auto value = read_value<Element<Word>>(row, d);
      std::memcpy(static_cast<void*>(own + i * kPerWord<Word>), &value, sizeof value);
    }
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
