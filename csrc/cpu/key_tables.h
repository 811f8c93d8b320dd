// key_ranges, block_keys and the tail's keys.
#pragma once

#include "csrc/cpu/sparse/selection.h"

namespace fulmen::cpu::FULMEN_ISA {

// A local `p`, which the stores cannot alias, lets the compiler take its options out of the loops.
template <class Id>
void write_ranges(const KeyRangeParams p, int64_t b) {
  const Id* ids = reinterpret_cast<const Id*>(p.ids.row(b).data);
  const int64_t step = p.ids.stride;
  int64_t t = 0, produced = 0;
  // The rows up to `end`: the document's own, and any before or after it.
  const auto write = [&](int64_t number, Span rows, int64_t end) __attribute__((always_inline)) {
    const KeyRangeParams::Document own = p.document(number, rows, produced);
    for (; t < own.queries.begin; ++t) p.write(b, t, own, false);
    for (; t < own.queries.end; ++t) p.write(b, t, own, !p.ids || ids[t * step] >= 0);
    for (; t < end; ++t) p.write(b, t, own, false);
    produced += p.keys_for(rows);
  };
  for (int64_t number = 0; t < p.queries; ++number) {
    Span rows{t, p.ids ? t + 1 : p.queries};
    while (rows.end < p.queries &&
           !p.starts_document(ids[rows.end * step], ids[(rows.end - 1) * step])) {
      ++rows.end;
    }
    if (p.cu_seqlens_q) {
      rows = {p.cu_seqlens_q.row().integer(number), p.cu_seqlens_q.row().integer(number + 1)};
    }
    write(p.cu_seqlens_q ? number : b, rows, number + 1 == p.documents ? p.queries : rows.end);
  }
}

inline void key_ranges(const KeyRangeParams& p) {
  const SerialIfSmall serial(4.0 * p.batch * p.queries);
  run_tasks_in_runs(p.batch, [&](int64_t b, int) {
    p.ids.dtype == Dtype::kInt32 ? write_ranges<int32_t>(p, b) : write_ranges<int64_t>(p, b);
  });
}

inline void block_keys(const BlockKeyParams& p) {
  const SerialIfSmall serial(p.batch * p.queries * (p.slots + 32.0));
  run_tasks_in_runs(p.batch * p.queries, [&](int64_t row, int) {
    const KeyList list = p.list(row / p.queries, row % p.queries);
    const int64_t size = p.block_size, count = p.slots / size;
    const auto lanes = Vec<uint32_t>(lane_numbers<int32_t>());
    int32_t* to = p.listed + row * p.slots;
    for (int64_t i = 0; i < count; ++i, to += size) {
      // Which blocks are seen is a guess, so there is no branch on it.
      const int64_t number = list.indices.integer(i);
      const bool is_seen = (number >= list.seen_blocks.begin) & (number < list.seen_blocks.end);
      const int64_t first = list.blocks.start + (number & -int64_t{is_seen}) * size;
      const auto begin = static_cast<uint32_t>(list.seen.begin);
      const auto seen = static_cast<uint32_t>(list.seen.size() & -int64_t{is_seen});
      for_each_vector<int32_t>(size, [=](auto at) {
        const Vec<uint32_t> keys = lanes + static_cast<uint32_t>(first + at.offset);
        at.store(to, keys - begin < seen ? Vec<int32_t>(keys) : splat(-1));
      });
    }
  });
}

inline void tail_keys(const TailKeyParams& given) {
  const SerialIfSmall serial(4.0 * given.batch * given.queries * (given.size + given.slots));
  const Scratch<int32_t> room(1, given.slots + kLanes<int32_t>);
  run_tasks_in_runs(given.batch * given.queries, [&](int64_t row, int thread) {
    const TailKeyParams p = given;  // which the stores cannot alias
    const int64_t b = row / p.queries, t = row % p.queries;
    const Span seen = p.visible(b, t);
    const auto begin = static_cast<uint32_t>(seen.begin), size = static_cast<uint32_t>(seen.size());
    const int bits = p.run_bits(seen);
    int32_t* to = p.listed + row * p.size;
    for_each_vector<int32_t>(p.size, [&](auto at) {
      auto places = Vec<uint32_t>(lane_numbers<int32_t>() + static_cast<int32_t>(at.offset));
      p.to_place(bits, places);
      at.store(to, places < size ? Vec<int32_t>(places + begin) : splat(-1));
    });
    const Selection selected = Selection::of(p, b, t, room.of(thread), nullptr);
    for_each_vector<int32_t>(selected.size, [&](auto at) {
      const Vec<uint32_t> places = Vec<uint32_t>(at.load(selected.keys)) - begin;
      Vec<uint32_t> sampled = places >> bits;
      p.to_place(bits, sampled);
      uint64_t both = bits_above(Vec<float>(at.pad(sampled == places, 0)), 0);
      for (; both; both &= both - 1) {
        to[(selected.keys[at.offset + __builtin_ctzll(both)] - begin) >> bits] = -1;
      }
    });
    p.log_weight[row] = p.log_of(bits);
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
