// Scores as integers of the same order, for keys and for blocks of them.
#pragma once

#include "csrc/cpu/simd/loops.h"

namespace fulmen::cpu::FULMEN_ISA {

// Integers in the order of the scores. Both zeros are one value, and NaN ranks highest.
template <class T>
FULMEN_INLINE Vec<Integer<T>> rank_of(Vec<T> score) {
  using Rank = Integer<T>;
  constexpr Rank kHighest = std::numeric_limits<Rank>::max();
  const Vec<Rank> magnitude = Vec<Rank>(score) & kHighest;
  return score == score ? (score < 0 ? -magnitude : magnitude) : splat(kHighest);
}

template <class T>
void rank_scores(const T* scores, int64_t size, Integer<T>* ranks) {
  for_each_vector<T>(size, [=](auto at) {
    at.store(reinterpret_cast<T*>(ranks), Vec<T>(rank_of<T>(at.load(scores))));
  });
}

// The rank of the higher of each two scores. An odd one out has its own.
template <class T>
void rank_pairs(const T* scores, int64_t size, Integer<T>* ranks) {
  int64_t i = 0;
  for (; i + 2 * kLanes<T> <= size; i += 2 * kLanes<T>) {
    const Vec<T> a = load(scores + i), b = load(scores + i + kLanes<T>);
    const Vec<T> even = shuffle<EveryOther<0>>(a, b), odd = shuffle<EveryOther<1>>(a, b);
    store(ranks + i / 2, rank_of<T>(even == even ? max(even, odd) : even));
  }
  Integer<T> rest[2 * kLanes<T>];
  rank_scores(scores + i, size - i, rest);
  for (int64_t j = 0; j < size - i; j += 2) {
    ranks[(i + j) / 2] = std::max(rest[j], rest[std::min(j + 1, size - i - 1)]);
  }
}

// The rank of the mean of two ranks' scores. It may be any, if one of those is not finite.
template <class Rank>
Rank rank_between(Rank low, Rank high) {
  using T = std::conditional_t<sizeof(Rank) == 8, double, float>;
  const auto score = [](Rank rank) {
    const T magnitude = __builtin_bit_cast(T, rank < 0 ? ~rank : rank);
    return rank < 0 ? -magnitude : magnitude;
  };
  return rank_of<T>(splat(score(low) / 2 + score(high) / 2))[0];
}

// Leaves the highest rank of each whole block of `size` where the keys' began.
template <class Rank>
void rank_whole_blocks(Rank* ranks, int64_t blocks, int64_t size) {
  constexpr int kWidth = kLanes<Rank>;
  for (; size % 2 == 0; size /= 2) {
    const int64_t pairs = blocks * size / 2;
    int64_t i = 0;
    for (; i + kWidth <= pairs; i += kWidth) {
      const Vec<Rank> a = load(ranks + 2 * i), b = load(ranks + 2 * i + kWidth);
      store(ranks + i, max(shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<1>>(a, b)));
    }
    for (; i < pairs; ++i) ranks[i] = std::max(ranks[2 * i], ranks[2 * i + 1]);
  }
  for (int64_t i = 0; i < blocks && size > 1; ++i) {
    ranks[i] = *std::max_element(ranks + i * size, ranks + (i + 1) * size);
  }
}

// The same for all of a row's blocks, of which the first and the last may be partial. Returns where
// their ranks begin.
template <class Rank>
Rank* rank_blocks(Rank* ranks, const KeyList& row) {
  const Span all = row.seen_blocks;
  if (row.blocks.size == 1) return ranks;
  const int64_t head = row.blocks.keys_of(all.begin, row.seen).size();
  ranks[head - 1] = *std::max_element(ranks, ranks + head);
  if (all.size() > 1) {
    Rank *whole = ranks + head, *end = ranks + row.seen.size();
    const Rank last = *std::max_element(whole + (all.size() - 2) * row.blocks.size, end);
    rank_whole_blocks(whole, all.size() - 2, row.blocks.size);
    whole[all.size() - 2] = last;
  }
  return ranks + head - 1;
}

// Whether a row begins with a whole block, and its blocks hold whole pairs of keys.
inline bool is_in_pairs(const KeyList& row) {
  return row.blocks.size % 2 == 0 && (row.seen.begin - row.blocks.start) % row.blocks.size == 0;
}

// For such a row, straight from its scores, which takes half as many ranks.
template <class T>
void rank_blocks_of_pairs(const T* scores, const KeyList& row, Integer<T>* ranks) {
  const int64_t whole = row.seen_blocks.size() - 1, size = row.blocks.size / 2;
  rank_pairs(scores, row.seen.size(), ranks);
  const auto last = *std::max_element(ranks + whole * size, ranks + ceil_div(row.seen.size(), 2));
  rank_whole_blocks(ranks, whole, size);
  ranks[whole] = last;
}

}  // namespace fulmen::cpu::FULMEN_ISA
