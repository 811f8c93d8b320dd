// The tables that say which keys a query sees: key_ranges', block_keys' and the tail's.
#pragma once

#include "csrc/mask.h"

namespace fulmen {

// A batch entry is one document, unless `cu_seqlens_q` or `ids` cut it into several.
struct KeyRangeParams {
  int64_t batch = 0, queries = 0;
  int64_t keys = -1;  // if negative, as many as the queries produce
  bool causal = true;
  int64_t window = INT64_MAX, ratio = 1;
  View cu_seqlens_q, cu_seqlens_k;  // ascending; without the second, the queries produce the keys
  int64_t documents = 0;            // of cu_seqlens_q
  View ids;                         // [B,Sq]; a negative one is padding
  bool ids_are_positions = false;

  // A document's causal query i sees (offset + i + 1) / ratio keys. With `ends_align`, the offset
  // counts from where its last query would see its last key.
  int64_t offset = 0;
  bool ends_align = false;
  View offsets, seqused_q, seqused_k;  // one for each document; `offsets` replace `offset`

  View ranges;  // int32 [B,Sq,2], contiguous

  struct Document {
    Span queries, keys;
    int64_t offset = 0;
  };

  FULMEN_HOST_DEVICE int64_t keys_for(Span rows) const { return rows.size() / ratio; }

  FULMEN_HOST_DEVICE bool starts_document(int64_t id, int64_t before) const {
    return ids_are_positions ? id == 0 || id < before : id != before;
  }

  // `produced` is how many keys the earlier documents have produced.
  FULMEN_HOST_DEVICE Document document(int64_t number, Span rows, int64_t produced) const {
    Span own{produced, produced + keys_for(rows)};
    if (cu_seqlens_k) {
      own = {cu_seqlens_k.row().integer(number), cu_seqlens_k.row().integer(number + 1)};
    }
    if (keys >= 0) own = cu_seqlens_q ? Span{0, keys}.overlap(own) : Span{0, keys};
    if (seqused_q) rows.end = rows.begin + clamp(seqused_q.row().integer(number), 0, rows.size());
    if (seqused_k) own.end = own.begin + clamp(seqused_k.row().integer(number), 0, own.size());
    constexpr int64_t kFar = int64_t{1} << 62;  // beyond any keys · ratio, and safe to add to them
    const int64_t given = clamp(offsets ? offsets.row().integer(number) : offset, -kFar, kFar);
    return {rows, own, given + (ends_align ? own.size() * ratio - rows.size() : 0)};
  }

  // A query that `is_real` belongs to the document, and is no padding. Another sees no keys.
  FULMEN_HOST_DEVICE void write(int64_t b, int64_t t, const Document& own, bool is_real) const {
    const int64_t tokens = causal ? own.offset + (t - own.queries.begin) + 1 : INT64_MAX;
    const int64_t count = clamp(ratio == 1 ? tokens : tokens / ratio, 0, is_real * own.keys.size());
    int32_t* range = reinterpret_cast<int32_t*>(ranges.data) + 2 * (b * queries + t);
    range[0] = static_cast<int32_t>(own.keys.begin + (count > window ? count - window : 0));
    range[1] = static_cast<int32_t>(own.keys.begin + count);
  }
};

// Each slot's key, or -1.
struct BlockKeyParams : Mask {
  int32_t* listed = nullptr;  // [B,Sq,slots]
};

// A sample of the keys that a query sees and has not selected. Its range is cut into at most `size`
// runs of a power of two, and one key of each stands for its run.
struct TailKeyParams : Mask {
  int64_t size = 0;
  uint32_t seed = 0;
  int32_t* listed = nullptr;    // [B,Sq,size], with -1 for an empty slot
  float* log_weight = nullptr;  // [B,Sq]: of a run's length

  FULMEN_HOST_DEVICE int run_bits(Span seen) const {
    int bits = 0;
    while ((size << bits) < seen.size()) ++bits;
    return bits;
  }

  // A run's key, counted from the range's start, for a uint32_t or a vector of them. It goes by a
  // hash, since a fixed place in each run would meet one column of a table's rows.
  template <class Number>
  FULMEN_HOST_DEVICE void to_place(int bits, Number& run) const {
    Number hash = (run + seed * 0x85EBCA6Bu) * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x2C1B3C6Du;
    run = (run << bits) + (hash >> 1 >> (31 - bits));
  }

  FULMEN_HOST_DEVICE int32_t sample(Span seen, int bits, int64_t run) const {
    auto place = static_cast<uint32_t>(run);
    to_place(bits, place);
    return static_cast<int32_t>(place < seen.size() ? seen.begin + place : -1);
  }

  FULMEN_HOST_DEVICE static float log_of(int bits) { return 0.693147181f * bits; }
};

}  // namespace fulmen
