// Which keys each query sees, and where they live.
#pragma once

#include "csrc/view.h"

namespace fulmen {

// A sequence's keys: in one entry of a [B,Sk,...] tensor, or in pages of a [pages,size,...] pool.
struct KeyPlaces {
  int64_t sequence;
  Row table;  // absent without pages
  int64_t page_size, pages;

  struct Place {
    int64_t outer, inner;
  };

  FULMEN_HOST_DEVICE bool is_paged() const { return table.dtype != Dtype::kAbsent; }

  // A table holds fewer than 2^31 keys, and a narrow division is much faster.
  FULMEN_HOST_DEVICE int64_t page_of(int64_t key) const {
    return static_cast<uint32_t>(key) / static_cast<uint32_t>(page_size);
  }

  // A page outside the pool holds no keys.
  FULMEN_HOST_DEVICE bool holds(int64_t key) const {
    if (!is_paged()) return true;
    const int64_t page = table.integer(page_of(key));
    return page >= 0 && page < pages;
  }

  FULMEN_HOST_DEVICE bool holds_any(Span keys) const {
    for (int64_t key = keys.begin; key < keys.end; key = (page_of(key) + 1) * page_size) {
      if (holds(key)) return true;
    }
    return false;
  }

  // Inside the pool, even for a key that it does not hold.
  FULMEN_HOST_DEVICE Place of(int64_t key) const {
    if (!is_paged()) return {sequence, key};
    const int64_t page = page_of(key);
    return {clamp(table.integer(page), 0, pages - 1), key - page * page_size};
  }

  FULMEN_HOST_DEVICE Row row(const View& x, int64_t key, int64_t head = 0) const {
    const Place place = of(key);
    return x.row(place.outer, place.inner, head);
  }
};

// Block b is the `size` keys from start + b · size.
struct Blocks {
  int64_t size, start;

  // For keys from `start` on.
  FULMEN_HOST_DEVICE Span covering(Span keys) const {
    if (keys.empty()) return {};
    if (size == 1) return {keys.begin - start, keys.end - start};
    return {(keys.begin - start) / size, ceil_div(keys.end - start, size)};
  }

  FULMEN_HOST_DEVICE Span keys_of(int64_t block, Span within) const {
    return within.overlap({start + block * size, start + (block + 1) * size});
  }
};

// One query's list. Each listed block has a slot for each of its keys.
struct KeyList {
  Row indices;  // if absent, slot s is key s
  Span seen, seen_blocks;
  Blocks blocks;
  KeyPlaces places;

  // The seen keys of the i-th listed block, whether or not their pages hold them.
  FULMEN_HOST_DEVICE Span block(int64_t i) const {
    const int64_t number = indices.integer(i);
    return seen_blocks.contains(number) ? blocks.keys_of(number, seen) : Span{};
  }

  // -1 for an empty slot.
  FULMEN_HOST_DEVICE int64_t key(int64_t slot) const {
    int64_t key = slot;
    if (indices.dtype != Dtype::kAbsent) {
      const int64_t i = blocks.size == 1 ? slot : slot / blocks.size, number = indices.integer(i);
      if (!seen_blocks.contains(number)) return -1;
      key = blocks.start + (number - i) * blocks.size + slot;
    }
    return seen.contains(key) && places.holds(key) ? key : -1;
  }
};

// A query has a range of keys: its `key_range`, or else the causal keys, or else all. With
// `indices`, it sees only those keys of the range that are in the listed blocks.
struct Mask {
  int64_t batch = 0, queries = 0, keys = 0;
  bool causal = false;
  View key_range;                     // [B,Sq,2]
  int64_t longest_range = INT64_MAX;  // a longer one loses its end
  View indices;                       // [B,Sq,slots / block_size]
  int64_t slots = 0;
  int64_t block_size = 1;
  View block_start;  // [B,Sq]; keys before it are in no block, and so unseen

  // A *sequence* is a batch entry, or with `cu_seqlens_q` some of the one entry's queries.
  View seqused_k;     // [sequences]
  View cu_seqlens_q;  // [sequences + 1], ascending
  View page_table;    // [sequences, keys / page_size]
  int64_t sequences = 0, page_size = 1, pages = 0;

  struct Sequence {
    int64_t number;
    Span queries;
  };

  // Of a table that has a value for each query and key, or each query and slot.
  FULMEN_HOST_DEVICE int64_t columns() const { return indices ? slots : keys; }

  // Whether visible() reads device memory.
  FULMEN_HOST_DEVICE bool has_own_ranges() const { return key_range || seqused_k || block_start; }

  // One without queries, for a query that is in none.
  FULMEN_HOST_DEVICE Sequence sequence_of(int64_t b, int64_t t) const {
    if (!cu_seqlens_q) return {b, {0, queries}};
    const Row offsets = cu_seqlens_q.row();
    int64_t low = 0, high = sequences;
    if (t < offsets.integer(low) || t >= offsets.integer(high)) return {};
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (offsets.integer(middle) <= t ? low : high) = middle;
    }
    return {low, {offsets.integer(low), offsets.integer(high)}};
  }

  // The start is clamped so that every key's block has an int32 number.
  FULMEN_HOST_DEVICE Blocks blocks(int64_t b, int64_t t) const {
    return {block_size,
            block_start ? clamp(block_start.row(b).integer(t), keys - INT32_MAX, keys) : 0};
  }

  // A query's range. Always inside every buffer, whatever the mask's tensors hold.
  FULMEN_HOST_DEVICE Span visible(int64_t b, int64_t t) const {
    const Sequence own = sequence_of(b, t);
    if (own.queries.empty()) return {};
    const int64_t length = seqused_k ? clamp(seqused_k.row().integer(own.number), 0, keys) : keys;
    Span seen{0, causal ? clamp(t + 1 + length - own.queries.end, 0, length) : length};
    if (key_range) {
      const Row range = key_range.row(b, t);
      seen.begin = clamp(range.integer(0), 0, length);
      const int64_t most = clamp(longest_range, 0, length - seen.begin);
      seen.end = clamp(range.integer(1), seen.begin, seen.begin + most);
    }
    if (block_start) seen.begin = clamp(blocks(b, t).start, seen.begin, seen.end);
    return seen;
  }

  FULMEN_HOST_DEVICE KeyPlaces places(int64_t sequence) const {
    return {sequence, page_table.row(sequence), page_size, pages};
  }

  FULMEN_HOST_DEVICE KeyList list(int64_t b, int64_t t) const {
    const Span seen = visible(b, t);
    const Blocks own = blocks(b, t);
    return {indices.row(b, t), seen, own.covering(seen), own, places(sequence_of(b, t).number)};
  }

  // Without pages.
  FULMEN_HOST_DEVICE bool sees_any(int64_t b, int64_t t) const {
    const KeyList listed = list(b, t);
    if (!indices) return !listed.seen.empty();
    for (int64_t i = 0; i * block_size < slots; ++i) {
      if (!listed.block(i).empty()) return true;
    }
    return false;
  }
};

}  // namespace fulmen
