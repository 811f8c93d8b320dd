// The tiles of the stages that multiply queries by keys: the scores and the teacher. Each
// head's products are used up in registers, and never reach memory.
#pragma once

#include "csrc/cuda/indexer/row_block.cuh"

namespace fulmen::cuda {

// Eight warps, four down the queries and two across the keys.
template <class E>
struct ProductTile {
  static constexpr int kWarpRows = kOnTensorCores<E> ? 32 : 16, kWarpKeys = 2 * kWarpRows;
  static constexpr int kSide = 4 * kWarpRows, kDepth = 128 / sizeof(E), kStages = 3;
  using Tile = SharedTile<E, kSide, kDepth>;
  using Acc = Accumulators<Accumulator<E>, kWarpRows, kWarpKeys>;
  static constexpr int kSharedBytes = 2 * kStages * Tile::kBytes;

  FULMEN_DEVICE static int warp_row() { return warp_index() / 2 * kWarpRows; }
  FULMEN_DEVICE static int warp_key() { return warp_index() % 2 * kWarpKeys; }

  struct Factors {
    MatrixView queries, keys;
    int64_t key_count;
  };

  // Whether the operands allow multiply<true>, which checks no alignment and no channel.
  static bool is_whole(const View& q, const View& k, int64_t dim) {
    return kOnTensorCores<E> && q.dtype == kDtype<E> && k.dtype == kDtype<E> && dim > 0 &&
           dim % kDepth == 0 && has_aligned_rows(q) && has_aligned_rows(k);
  }

  // For i < count: begin(i), then end(i, the product of the i-th factors), which advance(factors)
  // makes from those before. Keys that are the same for every i stay in shared memory if they fit.
  template <bool Whole, class Advance, class Begin, class End>
  FULMEN_DEVICE static void multiply(int count, int query_count, int dim, bool same_keys,
                                     Factors from, Advance advance, Begin begin, End end) {
    const int chunks = larger<int>(ceil_div(dim, kDepth), 1);
    const bool resident = same_keys && chunks <= kStages;
    const auto queries = [](int stage) { return Tile{shared_memory() + stage * Tile::kBytes}; };
    const auto keys = [&](int stage, int chunk) {
      return queries(kStages + (resident ? chunk : stage));
    };
    using Copy = RowCopy<kThreads, Tile>;
    if constexpr (Whole) {
      from.queries.data += Copy::offset(from.queries.row_stride) * sizeof(E);
      from.keys.data += Copy::offset(from.keys.row_stride) * sizeof(E);
    }
    int loaded = 0, loaded_chunks = 0, key_count = clamp(from.key_count, 0, kSide);
    const auto load = [&](Tile tile, MatrixView matrix, int rows) {
      const int d = loaded_chunks * kDepth;
      if constexpr (Whole) {
        const E* first = reinterpret_cast<const E*>(matrix.data) + d;
        Copy::start(tile, first, matrix.row_stride, rows);
      } else {
        load_tile<kThreads>(tile, matrix.at(0, d), rows, dim - d);
      }
    };
    auto stream = stream_of<kStages>([&](int stage) {
      if (loaded >= count) return;
      load(queries(stage), from.queries, query_count);
      if (!resident || loaded == 0) load(keys(stage, loaded_chunks), from.keys, key_count);
      if (++loaded_chunks < chunks) return;
      advance(from);
      loaded_chunks = 0, ++loaded, key_count = clamp(from.key_count, 0, kSide);
    });
    const bool has_rows = warp_row() < query_count;
    FULMEN_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      begin(i);
      Acc products;
      FULMEN_NO_UNROLL
      for (int chunk = 0; chunk == 0 || chunk < chunks; ++chunk) {
        const int stage = stream.next();
        if (!has_rows) continue;
        add_block<E>(products, [&](Acc& sums) {
          for_each_step<E, kDepth>(Whole ? kDepth : dim - chunk * kDepth, [&](int d) {
            sums.template add_tiles<Depth::kAlongRows, Depth::kAlongRows>(
                queries(stage), warp_row(), keys(stage, chunk), warp_key(), d);
          });
        });
      }
      if (has_rows) end(i, products);
    }
    sync_block();  // the caller may now reuse the stages
  }
};

// The first pair of a warp's accumulators.
struct Corner {
  int entry, query;
  int64_t key;

  template <class Acc, class T>
  FULMEN_DEVICE bool holds(const RowBlock<T>& block, int i) const {
    return block.held(entry, query + Acc::row(i)).holds(key);
  }

  template <class T, class Acc>
  FULMEN_DEVICE void store(const RowBlock<T>& block, Acc& sums, T* table) const {
    FULMEN_UNROLL
    for (int i = 0; i < Acc::kLaneRows; ++i) {
      if (!holds<Acc>(block, i)) continue;
      T* to = table + block.row(entry, query + Acc::row(i)) * block.keys + block.column(key);
      FULMEN_UNROLL
      for (int j = 0; j < Acc::kLaneColumns; ++j) to[Acc::column(j)] = sums.at(i, j);
    }
  }
};

// A lane's rows of an [entry][head][query] array, a head at a time.
template <class Acc, class Value>
class HeadValues {
 public:
  template <class T>
  FULMEN_DEVICE HeadValues(const RowBlock<T>& block, const Value* array, int64_t heads, Corner warp)
      : next_(array + block.head_row(warp.entry, heads, 0, warp.query + Acc::row(0))),
        step_(block.queries),
        rows_(block.queries - warp.query - Acc::row(0)) {}

  // Rows past the block's end stay zeros.
  FULMEN_DEVICE void load_next() {
    FULMEN_UNROLL
    for (int i = 0; i < Acc::kLaneRows; ++i) {
      if (8 * i < rows_) values_[i] = next_[8 * i];
    }
    next_ += step_;
  }

  FULMEN_DEVICE Value operator[](int i) const { return values_[i]; }

 private:
  const Value* next_;
  int step_, rows_;
  Value values_[Acc::kLaneRows] = {};
};

// The tiles of queries × keys that a block owns: one, or in a ring all that share their columns.
template <class E>
struct PairTile : ProductTile<E> {
  using Base = ProductTile<E>;

  // So many tiles of queries go through the keys together. The blocks in flight then form about a
  // square, and read each operand from L2 many times.
  FULMEN_HOST_DEVICE static int together(const RowBlockOf<E>& block) {
    const int64_t tiles = ceil_div(block.queries, Base::kSide);
    return ceil_div(tiles, ceil_div(tiles, 12));
  }

  static int64_t blocks(const RowBlockOf<E>& block) {
    const int64_t rows = round_up(ceil_div(block.queries, Base::kSide), together(block));
    return block.entries * rows * (block.keys / Base::kSide);
  }

  // Calls body(the tile's first pair), from the block's first turn of the ring on.
  template <bool OneTurn = false, class Body>
  FULMEN_DEVICE static void for_each(const RowBlockOf<E>& block, Body body) {
    Coordinates at;
    const int group = together(block), in_group = at.next(group);
    const int64_t offset = int64_t{at.next(block.keys / Base::kSide)} * Base::kSide;
    const int groups = ceil_div(block.queries, group * Base::kSide);
    const int first = (at.next(groups) * group + in_group) * Base::kSide;
    if (first >= block.queries) return;
    const Span span = block.span(at.rest, first);
    FULMEN_NO_UNROLL
    for (int64_t key = span.begin + offset + block.first_turn * block.keys; key < span.end;
         key += block.keys) {
      body(Corner{at.rest, first, key});
      if (OneTurn) return;
    }
  }

  FULMEN_DEVICE static Corner of_warp(Corner tile) {
    return {tile.entry, tile.query + Base::warp_row(), tile.key + Base::warp_key()};
  }
};

}  // namespace fulmen::cuda
