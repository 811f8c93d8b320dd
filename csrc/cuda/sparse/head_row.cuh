// One head's products with a query's slots, which one warp works through.
#pragma once

#include "csrc/cuda/sparse/gathered.cuh"

namespace fulmen::cuda {

template <class T>
struct HeadRow {
  // Launch this many blocks; the last may have spare warps, whose `exists` is false.
  static int64_t blocks(const QueryBlock& block, int64_t heads) {
    return ceil_div(block.rows * heads, kThreads / 32);
  }

  FULMEN_DEVICE HeadRow(const QueryBlock& block, int64_t heads) : block(block) {
    index = int64_t{block_index()} * (kThreads / 32) + warp_index();
    exists = index < block.rows * heads;
    row = exists ? index / heads : 0;
    head = index % heads;
    b = block.batch(row);
    t = block.query(row);
    listed = block.mask.list(b, t);
  }

  // Calls body(position in a [row][head][slot] array, whether the slot holds a key).
  template <class Body>
  FULMEN_DEVICE void for_each(Body body) const {
    for (int64_t slot = lane_index(); slot < block.slots; slot += 32) {
      body(index * block.padded_slots + slot, block.key(listed, slot) >= 0);
    }
  }

  template <class Term, class Combine>
  FULMEN_DEVICE T reduce(T start, Term term, Combine combine) const {
    for_each([&](int64_t at, bool valid) {
      if (valid) start = combine(static_cast<T>(term(at)), start);
    });
    return reduce_lanes<32>(start, combine);
  }

  template <class Term>
  FULMEN_DEVICE T sum(Term term) const {
    return reduce(0, term, Add{});
  }

  // Passes over NaN; -inf for nothing.
  template <class Term>
  FULMEN_DEVICE T max(Term term) const {
    return reduce(-infinity<T>(), term, Larger{});
  }

  const QueryBlock& block;
  int64_t index, b, t;
  int row, head;
  bool exists;
  KeyList listed;
};

}  // namespace fulmen::cuda
