// The score stage: I = Σ_h w · f(q·k), and a bit for each derivative of f, for the gradients.
#pragma once

#include "csrc/cpu/indexer/key_tiles.h"
#include "csrc/cpu/indexer/score_function.h"
#include "csrc/cpu/indexer/workspace.h"
#include "csrc/cpu/tile/listed_rows.h"

namespace fulmen::cpu::FULMEN_ISA {

// A tile's scores, from so many heads' rows of products.
template <bool KeepSigns, class T>
FULMEN_INLINE void add_heads(const ScoreFunction<T> f, const T* products, const T* weights,
                             int64_t heads, bool accumulate, T* scores, uint64_t* signs) {
  constexpr int kWidth = kLanes<T>, kVectors = kTileKeys / kWidth;
  // One running sum, so that a query's bits do not depend on where the pieces cut its heads.
  Vec<T> sums[kVectors];
  FULMEN_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = accumulate ? load(scores + v * kWidth) : Vec<T>{};
  for (int64_t h = 0; h < heads; ++h, products += kTileKeys) {
    const Vec<T> weight = splat(weights[h]);
    uint64_t bits = 0;
    FULMEN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> product = load(products + v * kWidth);
      sums[v] += weight * f(product);
      if constexpr (KeepSigns) bits |= f.derivative_bits(product) << v * kWidth;
    }
    if constexpr (KeepSigns) signs[h] = bits;
  }
  FULMEN_UNROLL
  for (int v = 0; v < kVectors; ++v) store(scores + v * kWidth, sums[v]);
}

template <class Word>
class ScoreStage {
  using T = Accumulator<Word>;

 public:
  ScoreStage(const IndexerParams& p, const Plan& plan, const Workspace<T>& work)
      : p_(p),
        work_(work),
        function_(p),
        reuses_keys_(2 * plan.tile_visits > 3 * plan.tiles_in_use),
        keys_(p, plan, p.k, 1, p.dim, reuses_keys_),
        staged_(kTileKeys, padded_words<Word>(p.dim)),
        queries_(plan.group_queries * p.heads, padded_words<Word>(p.dim)),
        weights_(plan.group_queries, p.heads),
        products_(kPieceRows, kTileKeys) {
    // Columns that no query sees may stay unwritten, and are summed all the same.
    for (int thread = 0; thread < thread_count(); ++thread) {
      fill(products_.of(thread), kPieceRows * kTileKeys, T{});
    }
  }

  void run(const Block& block) const {
    keys_.prepare(block);
    // With few queries, as in decoding, the threads share the keys instead.
    const int64_t groups = block.groups.size();
    const int64_t pieces = ceil_div(2 * thread_count(), groups);
    run_tasks(groups * pieces, [&](int64_t task, int thread) {
      const Group& group = block.groups[groups - 1 - task / pieces];
      const int64_t piece = task % pieces, count = group.tiles.size();
      const Span tiles{group.tiles.begin + count * piece / pieces,
                       group.tiles.begin + count * (piece + 1) / pieces};
      if (!tiles.empty()) run_tiles(group, tiles, thread);
    });
  }

 private:
  // Products are summed over heads this many rows at a time, while they are in the L1 cache.
  static constexpr int64_t kPieceRows = 4 * kRegisterRows, kStepRows = 16;

  void run_tiles(const Group& group, Span tiles, int thread) const {
    const int64_t heads = p_.heads, rows = group.count * heads;
    const Matrix<Word> queries{queries_.of(thread), padded_words<Word>(p_.dim)};
    T* weights = weights_.of(thread);
    T* products = products_.of(thread);
    for (int64_t i = 0; i < group.count; ++i) {
      read_row(p_.w.row(group.batch, group.first + i), heads, weights + i * heads);
      for (int64_t h = 0; h < heads; ++h) {
        read_padded(p_.q.row(group.batch, group.first + i, h), p_.dim, queries[i * heads + h]);
      }
      if (heads == 0) {
        fill(&work_.scores[group.offset(i, tiles.begin * kTileKeys)], tiles.size() * kTileKeys,
             T{});
      }
    }

    // In a decoding step with few heads, transposing the keys would cost more than using them.
    const bool is_step = !reuses_keys_ && rows <= kStepRows;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      if (tile % kTilesPerCheck == 0) check_interrupt();
      const Strips<Word> keys = is_step ? Strips<Word>{} : keys_.get(group.batch, 0, tile, thread);
      int64_t query = 0, head = 0;
      for (int64_t first = 0; first < rows; first += kPieceRows) {
        const int64_t end = std::min(rows, first + kPieceRows);
        is_step ? multiply_in_place(group.batch, tile, std::min(tile + 1, tiles.end - 1), rows,
                                    queries, thread)
                : multiply<Word>(end - first, group.keys_in(tile), words_for<Word>(p_.dim),
                                 queries.at(first, 0), keys, {products, kTileKeys}, false);
        for (int64_t row = first; row < end;) {
          const int64_t count = std::min(heads - head, end - row);
          const T* from = products + (row - first) * kTileKeys;
          T* scores = &work_.scores[group.offset(query, tile * kTileKeys)];
          if (p_.dq) {
            add_heads<true>(function_, from, weights + row, count, head > 0, scores,
                            work_.tile_signs(group, tile) + row);
          } else {
            add_heads<false>(function_, from, weights + row, count, head > 0, scores, nullptr);
          }
          row += count;
          head += count;
          if (head == heads) ++query, head = 0;
        }
      }
    }
  }

  // A tile's keys, a page at a time. One past the last key is the tile's first again.
  void locate(int64_t b, int64_t tile, const char** rows) const {
    const KeyPlaces places = p_.places(b);
    const int64_t first = tile * kTileKeys, count = std::min(kTileKeys, p_.keys - first);
    const int64_t step = p_.k.leading[1] * size_of(p_.k.dtype);
    for (int64_t i = 0; i < count;) {
      const KeyPlaces::Place place = places.of(first + i);
      const int64_t end =
          places.is_paged() ? std::min(count, i + p_.page_size - place.inner) : count;
      for (char* row = p_.k.row(place.outer, place.inner).data; i < end; row += step)
        rows[i++] = row;
    }
    std::fill(rows + count, rows + kTileKeys, rows[0]);
  }

  // It asks for the `next` tile's keys meanwhile, which among pages the hardware cannot foresee.
  void multiply_in_place(int64_t b, int64_t tile, int64_t next, int64_t rows, Matrix<Word> queries,
                         int thread) const {
    const View& k = p_.k;
    const Matrix<T> products{products_.of(thread), kTileKeys};
    const int64_t words = words_for<Word>(p_.dim);
    const int64_t ahead = clamp(4096 / (p_.dim * size_of(k.dtype) + 1), 8, kTileKeys);
    const char* keys[2 * kTileKeys];
    locate(b, tile, keys), locate(b, next, keys + kTileKeys);
    const auto multiply_as = [&]<class E>(E*) {
      dot_rows<Word>(rows, std::min(kTileKeys, p_.keys - tile * kTileKeys), words, queries,
                     StreamedRows<E>{{keys}, ahead}, products);
    };
    if constexpr (kPerWord<Word> == 1) {
      if (has_vectors<T>(k.row())) return with_vectors<T>(k.row(), multiply_as);
    }
    const Matrix<Word> staged{staged_.of(thread), queries.stride};
    for (int64_t i = 0; i < kTileKeys && !is_words<Word>(k.row(), p_.dim); ++i) {
      read_padded({const_cast<char*>(keys[i]), k.dtype, k.stride}, p_.dim, staged[i]);
      keys[i] = reinterpret_cast<const char*>(staged[i]);
    }
    multiply_as(queries.data);
  }

  const IndexerParams& p_;
  const Workspace<T>& work_;
  ScoreFunction<T> function_;
  bool reuses_keys_;
  KeyTiles<Word> keys_;
  Scratch<Word> staged_, queries_;
  Scratch<T> weights_, products_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
