// Exact top-k of one row, by bisecting on the scores' bit patterns. A long row is first thinned out
// by a threshold from a sample.
#pragma once

#include "csrc/cpu/indexer/score_row.h"

namespace fulmen::cpu::FULMEN_ISA {

// Integers in the order of the scores. Both zeros are one value, and NaN ranks highest.
template <class T>
void rank_scores(const T* scores, int64_t size, Integer<T>* ranks) {
  using Rank = Integer<T>;
  constexpr Rank kHighest = std::numeric_limits<Rank>::max();
  for_each_vector<T>(size, [=](auto at) {
    const Vec<T> score = at.load(scores);
    const Vec<Rank> magnitude = Vec<Rank>(score) & kHighest;
    const Vec<Rank> rank = score == score ? (score < 0 ? -magnitude : magnitude) : splat(kHighest);
    at.store(reinterpret_cast<T*>(ranks), Vec<T>(rank));
  });
}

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

// Of a key that no page holds. It is below every score's.
template <class Rank>
constexpr Rank kNoRank = std::numeric_limits<Rank>::min();

// At most `count` ranks, namely `above`, lie above `rank`, and more than `count` at it or above,
// unless exactly `count` lie above.
template <class Rank>
struct Threshold {
  Rank rank;
  int64_t above;
};

template <class Rank>
Threshold<Rank> bisect(const Rank* ranks, int64_t size, int64_t count, Rank low = kNoRank<Rank>) {
  Threshold<Rank> high{std::numeric_limits<Rank>::max(), 0};
  while (high.above < count && low + 1 < high.rank) {
    const Rank middle = (low >> 1) + (high.rank >> 1) + (low & high.rank & 1);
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
  Rank low = kNoRank<Rank>;
  if (size >= 8 * kSample && size >= 8 * count) {
    const Rank floor = sampled_floor(ranks, size, count, room);
    const int64_t most = size / 2;
    int64_t survivors = 0;
    for_each_above<T>(ranks, size, floor, [&](int64_t i) {
      const int64_t at = std::min(survivors++, most - 1);
      room[at] = ranks[i], room[most + at] = static_cast<Rank>(i);
    });
    if (survivors > count && survivors <= most) {
      ranks = room, positions = room + most, size = survivors, low = floor;
    }
  }
  const Threshold<Rank> high = bisect(ranks, size, count, low);
  int64_t ties = count - high.above;
  for_each_above<T>(ranks, size, ties > 0 ? high.rank - 1 : high.rank, [&](int64_t i) {
    if (ranks[i] > high.rank || ties-- > 0)
      *selected++ = static_cast<int32_t>(positions ? positions[i] : i);
  });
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

// Calls body(keys) for the part of the row that lies in each page outside the pool.
template <class Body>
void for_each_hole(const KeyList& row, Body body) {
  const KeyPlaces& places = row.places;
  if (!places.is_paged() || row.seen.empty()) return;
  const int64_t size = places.page_size;
  for (int64_t page = row.seen.begin / size; page * size < row.seen.end; ++page) {
    if (Span{0, places.pages}.contains(places.table.integer(page))) continue;
    body(row.seen.overlap({page * size, (page + 1) * size}));
  }
}

template <class T>
void select_blocks(const IndexerParams& p, const TopkJob& job, ScoreRow<T> row) {
  using Rank = Integer<T>;
  auto* selected = reinterpret_cast<int32_t*>(job.selected.row(row.batch, row.query).data);
  const KeyList own = p.list(row.batch, row.query);
  bool has_holes = false;
  for_each_hole(own, [&](Span) { has_holes = true; });

  // The candidates are counted from 0 at first, and `numbers` lists them if some blocks are none.
  int64_t count = own.seen_blocks.size();
  Rank *ranks = reinterpret_cast<Rank*>(row.weights),
       *numbers = reinterpret_cast<Rank*>(row.target);
  if (count > job.topk || has_holes) {
    count > job.topk ? rank_scores(row.scores, row.size, ranks) : fill<Rank>(ranks, row.size, 0);
    for_each_hole(own, [&](Span keys) {
      fill(ranks + (keys.begin - own.seen.begin), keys.size(), kNoRank<Rank>);
    });
    ranks = rank_blocks(ranks, own);
  }
  if (has_holes) {
    const int64_t blocks = std::exchange(count, 0);
    for (int64_t i = 0; i < blocks; ++i) {
      if (ranks[i] != kNoRank<Rank>)
        ranks[count] = ranks[i], numbers[count++] = static_cast<Rank>(i);
    }
  }

  const int64_t taken = std::min(count, job.topk), kept = job.keep_first + job.keep_last;
  std::iota(selected, selected + taken, 0);
  std::fill(selected + taken, selected + job.topk, -1);
  if (count > job.topk) {
    int32_t *first = selected + job.keep_first, *last = first + job.topk - kept;
    select_topk<T>(ranks + job.keep_first, count - kept, job.topk - kept,
                   reinterpret_cast<Rank*>(row.scores), first);
    for (int32_t* slot = first; slot < last; ++slot) *slot += static_cast<int32_t>(job.keep_first);
    std::iota(last, last + job.keep_last, count - job.keep_last);
  }
  for (int64_t i = 0; i < taken; ++i) {
    selected[i] = static_cast<int32_t>(own.seen_blocks.begin +
                                       (has_holes ? numbers[selected[i]] : selected[i]));
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
