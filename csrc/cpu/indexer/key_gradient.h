// The key-gradient stage: dkᵀ += (w · q)ᵀ @ M, with M = dI · f′(q·k).
//
// One task owns a tile of keys and adds the groups in order, so the sum is the same whatever the
// number of threads.
#pragma once

#include "csrc/cpu/indexer/workspace.h"
#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class KeyGradientStage {
  using T = Accumulator<Word>;

 public:
  KeyGradientStage(const IndexerParams& p, const Plan& plan, const Workspace<T>& work)
      : p_(p),
        work_(work),
        width_(round_up(p.dim, kLanes<T>)),
        tiles_(ceil_div(p.keys, kTileKeys)),
        head_words_(words_for<Word>(p.heads)),
        depth_(round_up(plan.group_queries * head_words_, kLanes<Word>)),
        sums_{p.batch, tiles_, width_, kTileKeys},
        weighted_{plan.max_groups, p.dim, depth_},
        staging_(depth_, width_),
        masked_(depth_, kTileKeys),
        rows_(kTileKeys, width_) {
    run_tasks(p.batch * tiles_, [&](int64_t task, int) {
      fill(sums(task / tiles_, task % tiles_).data, width_ * kTileKeys, T{});
    });
  }

  void run(const Block& block) const {
    const std::vector<Group>& groups = block.groups;
    run_tasks(groups.size(), [&](int64_t g, int thread) {
      if (!groups[g].tiles.empty()) weigh_queries(groups[g], weighted(g), thread);
    });

    // A task takes a few neighbouring tiles, which share each group's queries in the cache.
    Span tiles;
    for (const Queries& band : block.bands) tiles = tiles.hull(band.tiles);
    const int64_t first_batch = block.batches().begin, batches = block.batches().size();
    const int64_t step = clamp(batches * tiles.size() / (16 * thread_count()), 1, 4);
    const int64_t runs = ceil_div(tiles.size(), step);
    run_tasks(batches * runs, [&](int64_t task, int thread) {
      const int64_t b = first_batch + task / runs, first = tiles.begin + task % runs * step;
      const Strips<Word> masked{masked_.of(thread), depth_ * kStrip<Word>};
      auto group = std::partition_point(groups.begin(), groups.end(),
                                        [b](const Group& g) { return g.batch < b; });
      for (; group != groups.end() && group->batch == b; ++group) {
        const Span run = group->tiles.overlap({first, first + step});
        for (int64_t tile = run.begin; tile < run.end; ++tile) {
          mask_gradient(*group, tile, masked);
          multiply<Word>(p_.dim, group->keys_in(tile), group->count * head_words_,
                         weighted(group - groups.begin()), masked, sums(b, tile), true);
        }
      }
    });
  }

  void finish() const {
    run_tasks(p_.batch * tiles_, [&](int64_t task, int thread) {
      const int64_t b = task / tiles_, first = task % tiles_ * kTileKeys;
      const int64_t count = std::min(kTileKeys, p_.keys - first);
      const Matrix<T> rows{rows_.of(thread), width_};
      transpose(sums(b, task % tiles_), p_.dim, count, rows);
      for (int64_t i = 0; i < count; ++i) write_row(rows[i], p_.dim, p_.dk.row(b, first + i));
    });
  }

 private:
  Matrix<T> sums(int64_t b, int64_t tile) const {
    return {sums_.data() + (b * tiles_ + tile) * width_ * kTileKeys, kTileKeys};
  }

  Matrix<Word> weighted(int64_t group) const {
    return {weighted_.data() + group * p_.dim * depth_, depth_};
  }

  // to[d][query, head] = w · q. NaN and inf become 0, or 0 · NaN would spoil the keys that the
  // query does not see. For those that it sees, dI is NaN already.
  void weigh_queries(const Group& group, Matrix<Word> to, int thread) const {
    const Matrix<Word> staged{staging_.of(thread), width_};
    const Matrix<T> rows{rows_.of(thread), width_};
    fill(rows.data, kPerWord<Word> * width_, T{});
    for (int64_t i = 0; i < group.count; ++i) {
      const int64_t b = group.batch, t = group.first + i;
      for (int64_t word = 0; word < head_words_; ++word) {
        T weights[kPerWord<Word>] = {};
        for (int part = 0; part < kPerWord<Word>; ++part) {
          const int64_t h = word * kPerWord<Word> + part;
          if (h == p_.heads) break;
          weights[part] = read_value<T>(p_.w.row(b, t), h);
          read_row(p_.q.row(b, t, h), p_.dim, rows[part]);
        }
        for (int64_t d = 0; d < width_; d += kLanes<T>) {
          Vec<T> parts[kPerWord<Word>];
          for (int part = 0; part < kPerWord<Word>; ++part) {
            parts[part] = finite_or_zero(load(rows[part] + d) * weights[part]);
          }
          store(staged[i * head_words_ + word] + d, join_words<Word>(parts));
        }
      }
    }
    transpose(staged, group.count * head_words_, p_.dim, to);
  }

  // masked[query, head][key] = M.
  void mask_gradient(const Group& group, int64_t tile, Strips<Word> masked) const {
    constexpr int kWidth = kLanes<Word>, kVectors = kTileKeys / kWidth;
    const int64_t heads = p_.heads, head_words = head_words_;
    for (int64_t i = 0; i < group.count; ++i) {
      const T* from = &work_.scores[group.offset(i, tile * kTileKeys)];
      const uint64_t* signs = work_.tile_signs(group, tile) + i * heads;
      // dI as words in which one head's part is filled and the other's is 0.
      Vec<Word> gradient[kPerWord<Word>][kVectors];
      FULMEN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        FULMEN_UNROLL
        for (int part = 0; part < kPerWord<Word>; ++part) {
          Vec<T> parts[kPerWord<Word>] = {};
          parts[part] = load(from + v * kWidth);
          gradient[part][v] = join_words<Word>(parts);
        }
      }
      for (int64_t word = 0; word < head_words; ++word) {
        const int64_t h = word * kPerWord<Word>;
        static constexpr uint64_t kNoHead = 0;
        const uint64_t* next = kPerWord<Word> == 2 && h + 1 < heads ? signs + h + 1 : &kNoHead;
        FULMEN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Vec<Word> kept = keep_where(bits_of_vector<kWidth>(signs + h, v), gradient[0][v]);
          if constexpr (kPerWord<Word> == 2) {
            kept |= keep_where(bits_of_vector<kWidth>(next, v), gradient[1][v]);
          }
          store(masked.at(i * head_words + word, v * kWidth), kept);
        }
      }
    }
  }

  const IndexerParams& p_;
  const Workspace<T>& work_;
  int64_t width_, tiles_, head_words_, depth_;
  Buffer<T> sums_;         // [batch][tile][d][key]
  Buffer<Word> weighted_;  // [group][d][query, head]
  Scratch<Word> staging_, masked_;
  Scratch<T> rows_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
