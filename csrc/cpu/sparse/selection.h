// The keys that a query sees, as a list, and the operands of products over such lists.
#pragma once

#include "csrc/cpu/tile/listed_rows.h"

namespace fulmen::cpu::FULMEN_ISA {

inline int64_t longest_list(const Mask& mask) {
  int64_t longest = mask.slots;
  for (int64_t row = 0; row < mask.batch * mask.queries && !mask.indices; ++row) {
    longest = std::max(longest, mask.visible(row / mask.queries, row % mask.queries).size());
  }
  return longest;
}

// A list without empty slots.
struct Selection {
  int32_t *keys, *slots;  // `slots` is optional
  int64_t size;
  KeyPlaces places;

  // `keys` and `slots` have room for each of the query's columns, and a vector more.
  static Selection of(const Mask& mask, int64_t b, int64_t t, int32_t* keys, int32_t* slots) {
    const KeyList listed = mask.list(b, t);
    Selection own{keys, slots, 0, listed.places};
    if (!mask.indices) own.add(listed.seen, 0);
    const int64_t count = mask.slots / mask.block_size;
    if (listed.indices.dtype == Dtype::kInt32) own.add_blocks<int32_t>(listed, count);
    if (listed.indices.dtype == Dtype::kInt64) own.add_blocks<int64_t>(listed, count);
    if (listed.places.is_paged()) own.drop_keys_without_a_page();
    store(keys + own.size, Vec<int32_t>{});  // products read a few keys past the end
    return own;
  }

  // Each key as the `pool_size` tokens that it stands for.
  Selection tokens(int64_t pool_size, int32_t* memory) const {
    Selection all{memory, nullptr, 0, places};
    for (int64_t i = 0; i < size; ++i) all.add({keys[i] * pool_size, (keys[i] + 1) * pool_size}, 0);
    store(memory + all.size, Vec<int32_t>{});
    return all;
  }

 private:
  FULMEN_INLINE void add(Span run, int64_t first_slot) {
    const auto numbers = Vec<uint32_t>(lane_numbers<int32_t>());
    for (int64_t i = 0; i < run.size(); i += kLanes<int32_t>) {
      store(keys + size + i, numbers + static_cast<uint32_t>(run.begin + i));
      if (slots) store(slots + size + i, numbers + static_cast<uint32_t>(first_slot + i));
    }
    size += run.size();
  }

  template <int Size>
  FULMEN_INLINE void add_runs(Vec<uint32_t> firsts) {
    if constexpr (Size == 1) {
      store(keys + size, firsts), size += kLanes<int32_t>;
    } else {
      add_runs<Size / 2>(interleave<0>(firsts, firsts + Size / 2));
      add_runs<Size / 2>(interleave<kLanes<int32_t> / 2>(firsts, firsts + Size / 2));
    }
  }

  // The recommended sizes, a vector of blocks at a time while all are `whole`. Returns how many.
  FULMEN_INLINE int64_t add_whole_blocks(const int32_t* numbers, int64_t count, Blocks blocks,
                                         Span whole) {
    if (blocks.size > 4 || blocks.size == 3 || whole.empty()) return 0;
    const auto low = static_cast<int32_t>(whole.begin), high = static_cast<int32_t>(whole.end);
    int64_t i = 0;
    for (; i + kLanes<int32_t> <= count; i += kLanes<int32_t>) {
      const Vec<int32_t> own = load(numbers + i);
      if (bits_above(Vec<float>((own < low) | (own >= high)), 0)) {
        if (bits_above(Vec<float>(own >= 0), 0)) break;
        continue;  // the slots that top-k had left over
      }
      const auto firsts = Vec<uint32_t>(own) * static_cast<uint32_t>(blocks.size) +
                          static_cast<uint32_t>(blocks.start);
      blocks.size == 1 ? add_runs<1>(firsts)
                       : (blocks.size == 2 ? add_runs<2>(firsts) : add_runs<4>(firsts));
    }
    return i;
  }

  template <class Index>
  FULMEN_INLINE void add_blocks(const KeyList listed, int64_t count) {
    const auto* numbers = reinterpret_cast<const Index*>(listed.indices.data);
    const auto [block_size, start] = listed.blocks;
    const Span whole{ceil_div(listed.seen.begin - start, block_size),
                     (listed.seen.end - start) / block_size};
    const auto lanes = Vec<uint32_t>(lane_numbers<int32_t>());
    Selection own = *this;  // in registers
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (std::is_same_v<Index, int32_t>) {
        if (i % kLanes<int32_t> == 0 && !own.slots && listed.indices.stride == 1) {
          i += own.add_whole_blocks(numbers + i, count - i, listed.blocks, whole);
          if (i == count) break;
        }
      }
      const int64_t number = numbers[i * listed.indices.stride];
      const bool is_seen = (number >= listed.seen_blocks.begin) & (number < listed.seen_blocks.end);
      if (block_size == 1) {  // with no branch, since a tail's empty slots are a guess
        if (own.slots) own.slots[own.size] = static_cast<int32_t>(i);
        own.keys[own.size] = static_cast<int32_t>(static_cast<uint64_t>(number) + start);
        own.size += is_seen;
      } else if (!is_seen) {
        continue;
      } else if (!own.slots && block_size <= kLanes<int32_t> && whole.contains(number)) {
        store(own.keys + own.size, lanes + static_cast<uint32_t>(start + number * block_size));
        own.size += block_size;
      } else {
        const Span run = listed.blocks.keys_of(number, listed.seen);
        own.add(run, run.begin - start + (i - number) * block_size);
      }
    }
    size = own.size;
  }

  // Only attention takes pages, and it has no `slots`.
  void drop_keys_without_a_page() {
    size =
        std::remove_if(keys, keys + size, [&](int32_t key) { return !places.holds(key); }) - keys;
  }
};

// Some heads of each of a tile's entries, in a [B,Sq,heads,dim] tensor.
struct Heads {
  const View& x;
  int64_t batch, first_query;
  Span heads;  // of the first entry
  int64_t dim;
  bool across_heads = false;  // as in the tile

  int64_t query(int64_t entry) const { return across_heads ? first_query : first_query + entry; }
  int64_t head(int64_t entry, int64_t h) const {
    return heads.begin + (across_heads ? entry * heads.size() : 0) + h;
  }
  Row row(int64_t entry, int64_t h) const { return x.row(batch, query(entry), head(entry, h)); }
};

// The head of the keys or the values that a tile's first entry uses.
struct KeyHead {
  const View& x;
  int64_t head, dim;
};

// A value for each entry of a tile, each of its `rows`, and each selected key.
template <class T>
struct SlotValues {
  Matrix<T> values;
  int64_t rows;

  Matrix<T> of(int64_t query) const { return values.at(query * rows, 0); }
  SlotValues from_row(int64_t row) const { return {values.at(row, 0), rows}; }
};

// Room for those of so many tiles.
template <class T>
class PerSlot {
 public:
  PerSlot(int64_t tiles, int64_t queries, int64_t rows, int64_t slots)
      : queries_(queries),
        rows_(rows),
        stride_(round_up(slots, 32) + 16),
        values_{tiles, queries, rows, stride_} {}

  SlotValues<T> of(int64_t tile) const {
    return {{values_.data() + tile * queries_ * rows_ * stride_, stride_}, rows_};
  }

 private:
  int64_t queries_, rows_, stride_;
  Buffer<T> values_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
