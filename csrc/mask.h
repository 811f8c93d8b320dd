// Which keys each query sees.
#pragma once

#include "csrc/view.h"

namespace fulmen {

// One query's list.
struct KeyList {
  Row indices;
  Span seen;

  // -1 for an empty slot.
  FULMEN_HOST_DEVICE int64_t key(int64_t slot) const {
    const int64_t key = indices.integer(slot);
    return key >= seen.begin && key < seen.end ? key : -1;
  }
};

// A query has a range of keys: its `key_range`, or else the causal keys, or else all. With
// `indices`, it sees only those keys of the range that they list.
struct Mask {
  int64_t batch = 0, queries = 0, keys = 0;
  bool causal = false;
  View key_range;                     // [B,Sq,2]
  int64_t longest_range = INT64_MAX;  // a longer one loses its end
  View indices;                       // [B,Sq,slots]
  int64_t slots = 0;

  // Of a table that has a value for each query and key, or each query and slot.
  FULMEN_HOST_DEVICE int64_t columns() const { return indices ? slots : keys; }

  // A query's range. Always inside every buffer, whatever key_range holds.
  FULMEN_HOST_DEVICE Span visible(int64_t b, int64_t t) const {
    if (!key_range) return {0, causal ? clamp(t + 1 + keys - queries, 0, keys) : keys};
    const Row range = key_range.row(b, t);
    const int64_t begin = clamp(range.integer(0), 0, keys);
    return {begin, clamp(range.integer(1), begin, begin + clamp(longest_range, 0, keys - begin))};
  }

  FULMEN_HOST_DEVICE KeyList list(int64_t b, int64_t t) const {
    return {indices.row(b, t), visible(b, t)};
  }

  FULMEN_HOST_DEVICE bool sees_any(int64_t b, int64_t t) const {
    const KeyList listed = list(b, t);
    if (!indices) return !listed.seen.empty();
    int64_t slot = 0;
    while (slot < slots && listed.key(slot) < 0) ++slot;
    return slot < slots;
  }
};

}  // namespace fulmen
