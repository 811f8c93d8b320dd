// The exact top-k of a row of ranks, by bisection. A long row is first thinned out by a threshold
// from a sample.
#pragma once

#include "csrc/cpu/indexer/ranks.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Rank>
int64_t count_above(const Rank* ranks, int64_t size, Rank threshold) {
  constexpr int64_t kStep = 4 * kLanes<Rank>;
  Vec<Rank> counts[4] = {};
  int64_t i = 0;
  for (; i + kStep <= size; i += kStep) {
    FULMEN_UNROLL
    for (int v = 0; v < 4; ++v) {
      counts[v] = load(ranks + i + v * kLanes<Rank>) > threshold ? counts[v] + 1 : counts[v];
    }
  }
  for_each_vector<Rank>(
      Span{i, size}, [&](auto at) { counts[0] -= at.pad(at.load(ranks), threshold) > threshold; });
  return sum_lanes(counts[0] + counts[1] + counts[2] + counts[3]);
}

// At most `count` ranks, namely `above`, lie above `rank`, and more than `count` at it or above,
// unless exactly `count` lie above.
template <class Rank>
struct Threshold {
  Rank rank;
  int64_t above;
};

// Of more than `count` ranks. Halving the scores' range takes half as many passes as halving that
// of their bits, most of which lie near 0. But only the bits bound the passes, so they take over.
template <class Rank>
Threshold<Rank> bisect(const Rank* ranks, int64_t size, int64_t count) {
  constexpr int kPassesByScore = 16;
  Vec<Rank> least = splat(ranks[0]), most = least;
  for_each_vector<Rank>(size, [&](auto at) {
    const Vec<Rank> own = at.pad(at.load(ranks), ranks[0]);
    least = min(least, own), most = max(most, own);
  });
  Rank low = reduce(least, [&](Vec<Rank> a, Vec<Rank> b) { return min(a, b); }) - 1;
  Threshold<Rank> high{max_lanes(most), 0};
  for (int pass = 0; high.above < count && low + 1 < high.rank; ++pass) {
    Rank middle = pass < kPassesByScore ? rank_between(low, high.rank) : low;
    if (middle <= low || middle >= high.rank) {
      middle = (low >> 1) + (high.rank >> 1) + (low & high.rank & 1);
    }
    const int64_t found = count_above(ranks, size, middle);
    if (found > count) {
      low = middle;
    } else {
      high = {middle, found};
    }
  }
  return high;
}

// Calls body(i) for each rank above `floor`, in order. A word of bits at a time spares branches.
template <class T, class Body>
FULMEN_INLINE void for_each_above(const Integer<T>* ranks, int64_t size, Integer<T> floor,
                                  Body body) {
  for (int64_t first = 0; first < size; first += 64) {
    uint64_t bits = 0;
    for_each_vector<Integer<T>>(std::min<int64_t>(64, size - first), [&](auto at) {
      const auto is_above = at.pad(at.load(ranks + first), floor) > floor;
      bits |= bits_above(Vec<T>(is_above), 0) << at.offset;
    });
    for (; bits; bits &= bits - 1) body(first + __builtin_ctzll(bits));
  }
}

#if FULMEN_VECTOR_BYTES == 64
// Writes the positions that for_each_above visits, with no branch for each.
inline void compress_above(const int32_t* ranks, int64_t size, int32_t floor, int32_t* to) {
  for_each_vector<int32_t>(size, [&](auto at) {
    const auto own = __m512i(at.pad(at.load(ranks), floor));
    const __mmask16 above = _mm512_cmpgt_epi32_mask(own, __m512i(splat(floor)));
    const auto positions = __m512i(lane_numbers<int32_t>() + static_cast<int32_t>(at.offset));
    const int found = __builtin_popcount(above);
    _mm512_mask_storeu_epi32(to, (1 << found) - 1, _mm512_maskz_compress_epi32(above, positions));
    to += found;
  });
}
#endif

// A rank above which, very likely, somewhat more than `count` lie. `room` holds kSample.
constexpr int64_t kSample = 512;

template <class Rank>
Rank sampled_floor(const Rank* ranks, int64_t size, int64_t count, Rank* room) {
  const int64_t stride = size / kSample;
  for (int64_t i = 0; i < kSample; ++i) room[i] = ranks[i * stride + i % stride];
  const double expected = 1.0 * count * kSample / size;
  return bisect(room, kSample, static_cast<int64_t>(expected + 3 * std::sqrt(expected)) + 3).rank;
}

// Writes the positions of the `count` best of `size` > `count` ranks in ascending order; ties go to
// the lower one. `room` holds `size` values.
template <class T>
void select_topk(const Integer<T>* ranks, int64_t size, int64_t count, Integer<T>* room,
                 int32_t* selected) {
  using Rank = Integer<T>;
  const Rank* positions = nullptr;
  if (size >= 8 * kSample && size >= 8 * count) {
    const Rank floor = sampled_floor(ranks, size, count, room);
    const int64_t most = size / 2;
    int64_t survivors = 0;
    for_each_above<T>(ranks, size, floor, [&](int64_t i) {
      const int64_t at = std::min(survivors++, most - 1);
      room[at] = ranks[i], room[most + at] = static_cast<Rank>(i);
    });
    if (survivors > count && survivors <= most) {
      ranks = room, positions = room + most, size = survivors;
    }
  }
  const Threshold<Rank> high = bisect(ranks, size, count);
  int64_t ties = count - high.above;
#if FULMEN_VECTOR_BYTES == 64
  if constexpr (sizeof(Rank) == 4) {
    if (ties == 0 && !positions) return compress_above(ranks, size, high.rank, selected);
  }
#endif
  for_each_above<T>(ranks, size, ties > 0 ? high.rank - 1 : high.rank, [&](int64_t i) {
    if (ranks[i] > high.rank || ties-- > 0)
      *selected++ = static_cast<int32_t>(positions ? positions[i] : i);
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
