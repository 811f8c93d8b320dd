// The query-gradient stage. With M = dI · f′(q·k), and g = M @ k:
// dq = w · g and dw = Σ_d q · g.
#pragma once

#include "csrc/cpu/indexer/workspace.h"
#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class QueryGradientStage {
  using T = Accumulator<Word>;

 public:
  QueryGradientStage(const IndexerParams& p, const Plan& plan, const Workspace<T>& work)
      : p_(p),
        plan_(plan),
        work_(work),
        width_(round_up(p.dim, kLanes<T>)),
        tiles_(ceil_div(p.keys, kTileKeys)),
        strips_(ceil_div(p.dim, kStrip<Word>)),
        keys_{p.batch, strips_, tiles_, kTileWords * kStrip<Word>},
        masked_(plan.group_queries * p.heads, kRunWords),
        sums_(plan.group_queries * p.heads, width_),
        rows_(kPerWord<Word>, width_),
        weights_(1, p.heads) {
    run_tasks(p.batch * tiles_, [&](int64_t task, int thread) {
      const int64_t b = task / tiles_, tile = task % tiles_;
      if (tile >= plan.tiles(b).begin && tile < plan.tiles(b).end) pack_keys(b, tile, thread);
    });
  }

  void run(const Block& block) const {
    run_tasks(block.groups.size(), [&](int64_t task, int thread) {
      const Group& group = block.groups[block.groups.size() - 1 - task];
      const Matrix<T> sums{sums_.of(thread), width_};
      const Matrix<Word> masked{masked_.of(thread), kRunWords};
      for (int64_t tile = group.tiles.begin; tile < group.tiles.end; tile += kRunTiles) {
        if (tile % kTilesPerCheck < kRunTiles) check_interrupt();
        const Span run{tile, std::min(tile + kRunTiles, group.tiles.end)};
        mask_gradient(group, run, masked);
        const int64_t depth = (run.size() - 1) * kTileKeys + group.keys_in(run.end - 1);
        multiply<Word>(group.count * p_.heads, p_.dim, words_for<Word>(depth), masked,
                       keys(group.batch, tile), sums, tile > group.tiles.begin);
      }
      for (int64_t i = 0; i < group.count; ++i) {
        write_query(group.batch, group.first + i, sums.at(i * p_.heads, 0), thread);
      }
    });
  }

 private:
  static constexpr int64_t kTileWords = kTileKeys / kPerWord<Word>;
  static constexpr int64_t kRunWords = 128, kRunTiles = kRunWords / kTileWords;

  Strips<Word> keys(int64_t b, int64_t tile) const {
    constexpr int64_t kTileSize = kTileWords * kStrip<Word>;
    return {keys_.data() + (b * strips_ * tiles_ + tile) * kTileSize, tiles_ * kTileSize};
  }

  // NaN and inf become 0, or 0 · NaN would spoil the queries that do not see that key. Those that
  // do see it have NaN in dI already.
  void pack_keys(int64_t b, int64_t tile, int thread) const {
    const Matrix<T> rows{rows_.of(thread), width_};
    fill(rows.data, kPerWord<Word> * width_, T{});
    // The products cover whole sixteens of keys.
    const int64_t count = std::min(kTileKeys, round_up(p_.keys - tile * kTileKeys, 16));
    for (int64_t word = 0; word < words_for<Word>(count); ++word) {
      for (int part = 0; part < kPerWord<Word>; ++part) {
        const int64_t key = tile * kTileKeys + word * kPerWord<Word> + part;
        key < p_.keys ? read_row(p_.k.row(b, key), p_.dim, rows[part])
                      : fill(rows[part], p_.dim, T{});
      }
      for (int64_t d = 0; d < width_; d += kLanes<T>) {
        Vec<T> parts[kPerWord<Word>];
        for (int i = 0; i < kPerWord<Word>; ++i) parts[i] = finite_or_zero(load(rows[i] + d));
        store(keys(b, tile).at(word, d), join_words<Word>(parts));
      }
    }
  }

  // masked[query, head][key] = M.
  void mask_gradient(const Group& group, Span tiles, Matrix<Word> masked) const {
    using Bits = std::conditional_t<kPerWord<Word> == 2, uint16_t, Word>;
    constexpr int kWidth = kLanes<Bits>, kVectors = kTileKeys / kWidth;
    const int64_t heads = p_.heads;
    for (int64_t i = 0; i < group.count; ++i) {
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        alignas(64) Element<Word> narrowed[kTileKeys];
        convert(&work_.scores[group.offset(i, tile * kTileKeys)], 1, narrowed, 1, kTileKeys);
        Vec<Bits> gradient[kVectors];
        std::memcpy(gradient, narrowed, sizeof gradient);
        const uint64_t* signs = work_.tile_signs(group, tile) + i * heads;
        Word* to = masked[i * heads] + (tile - tiles.begin) * kTileWords;
        for (int64_t h = 0; h < heads; ++h, to += kRunWords) {
          FULMEN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const uint64_t bits = bits_of_vector<kWidth>(signs + h, v);
            store(to + v * kLanes<Word>, keep_where(bits, gradient[v]));
          }
        }
      }
    }
  }

  void write_query(int64_t b, int64_t t, Matrix<T> sums, int thread) const {
    const bool empty = plan_.visible(b, t).empty();
    T* query = rows_.of(thread);
    T* weights = weights_.of(thread);
    empty ? fill(weights, p_.heads, T{}) : read_row(p_.w.row(b, t), p_.heads, weights);
    for (int64_t h = 0; h < p_.heads; ++h) {
      T* g = sums[h];
      if (empty) {
        fill(g, p_.dim, T{});
      } else {
        read_row(p_.q.row(b, t, h), p_.dim, query);
        const T weight = weights[h];
        weights[h] = sum_over<T>(p_.dim, [=](auto at) {
          const Vec<T> sum = at.load(g);
          at.store(g, sum * weight);
          return sum * at.load(query);
        });
      }
      write_row(g, p_.dim, p_.dq.row(b, t, h));
    }
    write_row(weights, p_.heads, p_.dw.row(b, t));
  }

  const IndexerParams& p_;
  const Plan& plan_;
  const Workspace<T>& work_;
  int64_t width_, tiles_, strips_;
  Buffer<Word> keys_;
  Scratch<Word> masked_;
  Scratch<T> sums_, rows_, weights_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
