// Neighbouring queries of one batch entry, and the order in which they go through their keys.
//
// With few heads on a key head, using a key takes less time than fetching it from memory. So if the
// queries share enough keys, they *sweep*: all go through the keys together, a chunk that fits the
// L2 cache at a time, and each *visits* the chunks that hold keys of its own. Keys that
// are few enough to stay near the core anyway are read *in place*, which spares the visits.
#pragma once

#include "csrc/cpu/sparse/selection.h"

namespace fulmen::cpu::FULMEN_ISA {

// The most query heads on a key head for which tiles sweep.
constexpr int64_t kFewHeads = 8;

struct Visit {
  int32_t query, chunk;
  int32_t begin, end;  // in the query's list

  Span part() const { return {begin, end}; }
};

// Its *entries* are queries on one key head, or else one query `across_heads` that are neighbours.
struct QueryTile {
  const Selection* chosen;
  int64_t count;
  // Of a sweep: by chunk, and then by query. Without them, each query gathers its own keys.
  const Visit *visits = nullptr, *visits_end = nullptr;
  Span keys;
  int chunk_bits = 0;
  bool across_heads = false, reads_in_place = false;

  const Selection& list(int64_t entry) const { return chosen[across_heads ? 0 : entry]; }

  Span keys_of(int64_t chunk) const {
    return keys.overlap({chunk << chunk_bits, (chunk + 1) << chunk_bits});
  }
};

// A tile's size. It does not depend on the threads, and so neither do the results' bits.
struct TileShape {
  int64_t queries = 1;
  int chunk_bits = 0;  // a chunk has 2^chunk_bits keys
  bool reads_in_place = false;

  TileShape() = default;
  TileShape(const Mask& mask, int64_t streams, int64_t heads, int64_t key_bytes,
            double query_bytes) {
    constexpr double kTileBytes = 16 << 20, kEnoughUses = 64, kFewestTiles = 16;
    // A core with AVX-512 has an L2 cache of 1 MiB or more.
    constexpr int64_t kChunkBytes = (FULMEN_VECTOR_BYTES == 64 ? 512 : 128) << 10;
    if (!mask.indices || heads > kFewHeads) return;
    const double most =
        std::min({kTileBytes / query_bytes, kEnoughUses * mask.keys / (mask.slots + 1),
                  1.0 * mask.queries, 1.0 * streams * mask.queries / kFewestTiles});
    if (most < 8) return;
    queries = ceil_div(mask.queries, ceil_div(mask.queries, static_cast<int64_t>(most)));
    while (std::max<int64_t>(key_bytes, 64) << (chunk_bits + 1) <= kChunkBytes) ++chunk_bits;
  }

  // Short enough that its logits stay in the L2 cache beside the keys that its queries share.
  TileShape in_place() const {
    TileShape shape;
    shape.queries = std::min<int64_t>(queries, 48), shape.reads_in_place = true;
    return shape;
  }
};

// Room for so many tiles.
class QueryTiles {
 public:
  QueryTiles(int64_t tiles, TileShape shape, int64_t columns, bool with_slots)
      : shape_(shape),
        stride_(round_up(columns, 16) + 16),
        lists_per_query_(with_slots ? 2 : 1),
        chosen_{tiles, shape.queries},
        lists_{tiles, shape.queries, lists_per_query_, stride_},
        plans_(shape.queries > 1 ? tiles : 0) {}

  QueryTile find(const Mask& mask, int64_t b, Span queries, int64_t tile) const {
    return fill(tile, queries.size(), [&](int64_t i, int32_t* list) {
      int32_t* slots = lists_per_query_ > 1 ? list + stride_ : nullptr;
      return Selection::of(mask, b, queries.begin + i, list, slots);
    });
  }

  QueryTile tokens_of(const QueryTile& pools, int64_t pool_size, int64_t tile) const {
    if (pool_size == 1) return pools;
    return fill(tile, pools.count,
                [&](int64_t i, int32_t* list) { return pools.chosen[i].tokens(pool_size, list); });
  }

 private:
  struct alignas(64) Plan {
    std::vector<Visit> by_query, by_chunk;
    std::vector<int64_t> firsts;
    std::vector<int32_t> cuts;
  };

  template <class Make>
  QueryTile fill(int64_t number, int64_t count, Make make) const {
    constexpr int64_t kUsesOfAKey = 3;  // from which copying it into a chunk pays
    Selection* chosen = &chosen_[number * shape_.queries];
    bool may_sweep = count >= kUsesOfAKey && !shape_.reads_in_place;
    if (may_sweep) plans_[number].by_query.clear();
    Span keys;
    int64_t listed = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Selection& own = chosen[i] =
          make(i, &lists_[(number * shape_.queries + i) * lists_per_query_ * stride_]);
      if (!may_sweep || own.size == 0) continue;
      may_sweep =
          own.places.sequence == chosen->places.sequence && add_visits(own, i, plans_[number]);
      keys = keys.hull({own.keys[0], own.keys[own.size - 1] + int64_t{1}});
      listed += own.size;
    }
    if (shape_.reads_in_place) return {.chosen = chosen, .count = count, .reads_in_place = true};
    if (!may_sweep || listed == 0 || listed / kUsesOfAKey < keys.size()) return {chosen, count};
    const std::vector<Visit>& visits = sorted_visits(plans_[number], keys);
    return {chosen, count, visits.data(), visits.data() + visits.size(), keys, shape_.chunk_bits};
  }

  // False unless the list ascends.
  bool add_visits(const Selection& own, int64_t query, Plan& plan) const {
    plan.cuts.resize(stride_);
    int32_t* cuts = plan.cuts.data();
    const int32_t* keys = own.keys;
    const int bits = shape_.chunk_bits;
    int64_t count = 1;
    bool falls = false;
    cuts[0] = 0;
    for_each_vector<int32_t>(own.size - 1, [&](auto at) {
      const Vec<int32_t> key = at.load(keys), next = at.load(keys + 1);
      falls |= bits_above(Vec<float>(next < key), 0) != 0;
      for (uint64_t ends = bits_above(Vec<float>((key >> bits) != (next >> bits)), 0); ends;
           ends &= ends - 1) {
        cuts[count++] = static_cast<int32_t>(at.offset + __builtin_ctzll(ends) + 1);
      }
    });
    cuts[count] = static_cast<int32_t>(own.size);
    for (int64_t i = 0; i < count && !falls; ++i) {
      plan.by_query.push_back(
          {static_cast<int32_t>(query), keys[cuts[i]] >> bits, cuts[i], cuts[i + 1]});
    }
    return !falls;
  }

  const std::vector<Visit>& sorted_visits(Plan& plan, Span keys) const {
    const int64_t first = keys.begin >> shape_.chunk_bits;
    plan.firsts.assign(((keys.end - 1) >> shape_.chunk_bits) - first + 2, 0);
    for (const Visit& visit : plan.by_query) ++plan.firsts[visit.chunk - first + 1];
    std::partial_sum(plan.firsts.begin(), plan.firsts.end(), plan.firsts.begin());
    plan.by_chunk.resize(plan.by_query.size());
    for (const Visit& visit : plan.by_query)
      plan.by_chunk[plan.firsts[visit.chunk - first]++] = visit;
    return plan.by_chunk;
  }

  TileShape shape_;
  int64_t stride_, lists_per_query_;
  Buffer<Selection> chosen_;
  Buffer<int32_t> lists_;
  mutable std::vector<Plan> plans_;
};

// What a visit reads lies all over the tile's memory, so it is asked for so many visits early.
constexpr int kVisitsAhead = 2;

template <class Value>
FULMEN_INLINE void prefetch(const Value* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(Value)) __builtin_prefetch(values + i);
}

// The start of each row's part. The hardware follows a longer one by itself.
template <class Value>
FULMEN_INLINE void prefetch_part(Matrix<Value> values, int64_t rows, const Visit& visit) {
  for (int64_t row = 0; row < rows; ++row) {
    __builtin_prefetch(values[row] + visit.begin);
    __builtin_prefetch(values[row] +
                       std::min<int64_t>(visit.end - 1, visit.begin + 64 / sizeof(Value)));
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
