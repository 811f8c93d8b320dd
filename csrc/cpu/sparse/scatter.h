// sums[a query's i-th key] += Σ_head weights[head][i] · heads[head], in the two steps of a
// QuerySchedule. The weights stay where the products left them, in the place's SlotValues.
#pragma once

#include "csrc/cpu/sparse/key_sums.h"
#include "csrc/cpu/sparse/schedule.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class Scatter {
  using T = Accumulator<Word>;
  static constexpr int64_t kKeys = 24;  // in one product, whose weights then stay in the L1 cache

 public:
  // A tile has `terms` such sums, each with `heads` rows of the SlotValues, of at most that size.
  Scatter(int64_t places, int64_t queries, int64_t terms, int64_t heads, int64_t dim)
      : heads_(heads),
        depth_(words_for<Word>(heads)),
        terms_(terms),
        queries_(queries),
        stride_(round_up(dim, kLanes<T>) + 64 / sizeof(Word)),
        tiles_{places},
        rows_{places, queries, terms, depth_, stride_} {}

  static double query_bytes(int64_t heads, int64_t dim, int64_t slots) {
    return 64 + 1.0 * heads * sizeof(T) * (dim + slots);
  }

  // For each term in turn. With pairs, the weights become words in place.
  void prepare(int64_t place, int64_t term, const QueryTile& tile, SlotValues<T> weights,
               Heads heads) const {
    tiles_[place] = {tile, weights};
    for (int64_t i = 0; i < tile.count; ++i) {
      const int64_t size = tile.chosen[i].size;
      for (int64_t word = 0; word < depth_ && size > 0; ++word) {
        read_across([&](int64_t h) { return heads.row(i, h); }, word * kPerWord<Word>, heads_,
                    heads.dim, rows(place, i)[term * depth_ + word]);
        if constexpr (kPerWord<Word> == 2) {
          const Matrix<T> from = weights.of(i).at(term * heads_ + 2 * word, 0);
          for (int64_t j = 0; j < size; j += kLanes<T>) {
            const Vec<T> pair[] = {load(from[0] + j),
                                   2 * word + 1 < heads_ ? load(from[1] + j) : Vec<T>{}};
            store(weights.of(i)[term * depth_ + word] + j, join_words<Word>(pair));
          }
        }
      }
    }
  }

  // Some terms, as one product, added to some columns of the keys' sums.
  struct Target {
    Span terms, columns;
    typename KeySums<T>::Slot sums;
  };

  void add(int64_t place, Owner owner, Target target) const {
    const auto [tile, weights] = tiles_[place];
    if (target.columns.empty()) return;
    for (int64_t i = 0; i < tile.count && !tile.visits; ++i) {
      add_part(place, i, {0, tile.chosen[i].size}, owner, target);
    }
    const int64_t first_row = target.terms.begin * depth_, depth = target.terms.size() * depth_;
    for (const Visit* visit = tile.visits; visit < tile.visits_end; ++visit) {
      if (visit + kVisitsAhead < tile.visits_end) {
        const Visit& next = visit[kVisitsAhead];
        prefetch_part(Matrix<int32_t>{tile.chosen[next.query].keys, 0}, 1, next);
        prefetch_part(weights.of(next.query).at(first_row, 0), depth, next);
        prefetch(rows(place, next.query)[first_row], depth * stride_);
      }
      add_part(place, visit->query, visit->part(), owner, target);
    }
  }

 private:
  struct Prepared {
    QueryTile tile;
    SlotValues<T> weights;
  };

  Matrix<Word> rows(int64_t place, int64_t query) const {
    return {rows_.data() + (place * queries_ + query) * terms_ * depth_ * stride_, stride_};
  }

  void add_part(int64_t place, int64_t query, Span part, Owner owner, Target target) const {
    const int64_t first_row = target.terms.begin * depth_, depth = target.terms.size() * depth_;
    const int32_t* keys = tiles_[place].tile.chosen[query].keys;
    const Matrix<T> weights = tiles_[place].weights.of(query).at(first_row, 0);
    const auto term = [heads = rows(place, query).at(first_row, 0)](int64_t i) { return heads[i]; };
    for (int64_t next = part.begin; next < part.end;) {
      const Word* own_weights[kKeys];
      int32_t own_keys[kKeys];
      T* totals[kKeys];
      int64_t count = 0;
      // A small depth takes several passes. Their order at a key that is listed twice must not
      // depend on which other keys this owner has.
      const int64_t end = depth > kFewHeads ? part.end : std::min(part.end, next + kKeys);
      for (; next < end && count < kKeys; ++next) {
        own_weights[count] = reinterpret_cast<const Word*>(weights.data + next);
        own_keys[count] = keys[next];
        count += owner.of == 1 || owner.owns(keys[next]);
      }
      for (int64_t j = 0; j < count; ++j) totals[j] = target.sums.of(own_keys[j]);
      const auto weights_of = [&own_weights](int64_t j) { return own_weights[j]; };
      const auto total = [&totals](int64_t j) { return totals[j]; };
      depth > kFewHeads ? add_weighted_rows<Word>(count, depth, weights_of, weights.stride, term,
                                                  target.columns, total)
                        : add_few_weighted_rows<Word>(count, depth, weights_of, weights.stride,
                                                      term, target.columns, total);
    }
  }

  int64_t heads_, depth_, terms_, queries_, stride_;
  Buffer<Prepared> tiles_;
  Buffer<Word> rows_;  // [place][query][term][word of heads][channel]
};

}  // namespace fulmen::cpu::FULMEN_ISA
