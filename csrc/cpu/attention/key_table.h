// What each query sees, for the kernels that go through ranges of keys.
//
// Those kernels use a key several times as fast as the kernels for lists do. So lists that hold
// much of their ranges become a table of bits, which masks the ranges. It is no larger than they.
#pragma once

#include "csrc/cpu/sparse/query_tile.h"

namespace fulmen::cpu::FULMEN_ISA {

class KeyTable {
 public:
  struct Query {
    Span keys;
    bool has_gaps = false;
  };

  explicit KeyTable(const AttentionParams& p) : p_(p), tiles_(ceil_div(p.queries, 64)) {
    if (!p.indices) return;
    // How much of its range a list must hold. Each of a key head's query heads repays a gather.
    const double share = std::min(0.85, 0.3 * std::cbrt(p.group()));
    const bool may_pay = p.queries * p.group() >= 16 && p.queries >= 4 && !p.page_table;
    is_usable_ = may_pay && p.slots >= share * p.keys / 4 && sampled_share() >= share && fill();
  }

  // False for lists that the kernels for lists should take.
  bool is_usable() const { return is_usable_; }

  Query of(int64_t b, int64_t t) const {
    return p_.indices ? queries_[b * p_.queries + t] : Query{p_.visible(b, t)};
  }

  // A word for each key, in which the query has bit t % 64. Null without lists.
  uint64_t* words(int64_t b, int64_t t) const {
    return p_.indices ? &words_[(b * tiles_ + t / 64) * (p_.keys + 1)] : nullptr;
  }

 private:
  static Span hull_of(const Selection& list) {
    if (list.size == 0) return {};
    Vec<int32_t> least = splat(list.keys[0]), most = least;
    for_each_vector<int32_t>(list.size, [&](auto at) {
      const Vec<int32_t> keys = at.pad(at.load(list.keys), list.keys[0]);
      least = min(least, keys), most = max(most, keys);
    });
    return {-max_lanes(-least), max_lanes(most) + int64_t{1}};
  }

  // A run goes through the keys that any of its queries see, so neighbours are sampled together.
  double sampled_share() const {
    constexpr int64_t kSamples = 8, kNeighbours = 3;
    const Buffer<int32_t> room{p_.slots + kLanes<int32_t>};
    double listed = 0, spanned = 0;
    for (int64_t sample = 0; sample < kSamples && p_.batch > 0; ++sample) {
      const int64_t first = (p_.queries - kNeighbours) * (2 * sample + 1) / (2 * kSamples);
      Span all;
      for (int64_t t = first; t < first + kNeighbours; ++t) {
        const Selection list = Selection::of(p_, sample % p_.batch, t, room.data(), nullptr);
        listed += list.size, all = all.hull(hull_of(list));
      }
      spanned += kNeighbours * all.size();
    }
    return listed / std::max(spanned, 1.0);
  }

  // Returns the bit if the list repeats a key.
  static uint64_t mark(const Selection list, const Span keys, uint64_t bit, uint64_t* words) {
    uint64_t twice = 0;
    int32_t strays = list.size != keys.size();
    for (int32_t i = 0; i < list.size && list.size == keys.size(); ++i) {
      strays |= list.keys[i] - i - static_cast<int32_t>(keys.begin);
    }
    if (!strays) {  // a query that has kept all its keys
      for (int64_t key = keys.begin; key < keys.end; ++key) words[key] |= bit;
      return 0;
    }
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < list.size; ++i) {
      const uint64_t word = words[list.keys[i]];
      twice |= word, words[list.keys[i]] = word | bit;
    }
    return twice & bit;
  }

  // False if a list repeats a key, which one bit cannot say.
  bool fill() {
    words_ = {p_.batch, tiles_, p_.keys + 1};  // a vector's bits may be read with the next word
    queries_ = {p_.batch, p_.queries};
    const Scratch<int32_t> room(1, p_.slots + kLanes<int32_t>);
    std::atomic<bool> repeats{false};
    run_tasks(p_.batch * tiles_, [&](int64_t task, int thread) {
      const int64_t b = task / tiles_, first = task % tiles_ * 64;
      uint64_t *own = words(b, first), twice = 0;
      std::fill_n(own, p_.keys + 1, 0);
      for (int64_t t = first; t < std::min(first + 64, p_.queries) && !repeats; ++t) {
        const Selection list = Selection::of(p_, b, t, room.of(thread), nullptr);
        const Span keys = hull_of(list);
        twice |= mark(list, keys, uint64_t{1} << t % 64, own);
        queries_[b * p_.queries + t] = {keys, list.size < keys.size()};
      }
      if (twice) repeats = true;
    });
    return !repeats;
  }

  const AttentionParams& p_;
  int64_t tiles_;
  bool is_usable_ = true;
  Buffer<uint64_t> words_;
  Buffer<Query> queries_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
