// One query's selection: its kept blocks, and the best of those between that a page holds.
#pragma once

#include "csrc/cpu/indexer/score_row.h"
#include "csrc/cpu/indexer/select.h"

namespace fulmen::cpu::FULMEN_ISA {

// Of a key that no page holds. It is below every score's.
template <class Rank>
constexpr Rank kNoRank = std::numeric_limits<Rank>::min();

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
  if (count > job.topk && !has_holes && is_in_pairs(own)) {
    rank_blocks_of_pairs(row.scores, own, ranks);
  } else if (count > job.topk || has_holes) {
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
