// What each query sees, for the kernels that go through ranges of keys.
//
// Those kernels use a key several times as fast as the kernels for lists do. So lists that hold
// much of their ranges become a table of bits, which masks the ranges. It is no larger than they.
//
// Lists may also lie far apart and yet be much alike, as a tail's are. For a forward pass, each
// *band* of queries then numbers its keys anew as they first appear, and the ranges count those.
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
    const bool is_dense = may_pay && p.slots >= share * p.keys / 4 && sampled_share() >= share;
    const bool may_renumber =
        may_pay && !p.grad_out && p.queries >= 32 && p.slots >= 32 && p.keys <= p.queries * p.slots;
    is_usable_ = is_dense ? fill() : may_renumber && fill_renumbered(share);
  }

  // False for lists that the kernels for lists should take.
  bool is_usable() const { return is_usable_; }

  Query of(int64_t b, int64_t t) const {
    return p_.indices ? queries_[b * p_.queries + t] : Query{p_.visible(b, t)};
  }

  // A word for each key, in which the query has bit t % 64. Null without lists.
  uint64_t* words(int64_t b, int64_t t) const {
    return p_.indices ? &words_[(b * tiles_ + t / 64) * (width_ + 1)] : nullptr;
  }

  bool starts_band(int64_t t) const { return is_renumbered_ && t % kBandQueries == 0; }

  // The keys that the numbers of that query's band stand for. Null if they are the keys' own.
  const std::vector<int32_t>* band_keys(int64_t b, int64_t t) const {
    return is_renumbered_ ? &bands_[b * ceil_div(p_.queries, kBandQueries) + t / kBandQueries]
                          : nullptr;
  }

 private:
  static constexpr int64_t kBandQueries = 512;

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

  void allocate(int64_t width) {
    width_ = width;
    words_ = {p_.batch, tiles_, width + 1};  // a vector's bits may be read with the next word
    queries_ = {p_.batch, p_.queries};
  }

  // Queries come in order. False if the list repeats a key, which one bit cannot say.
  bool enter(int64_t b, int64_t t, const Selection& list) const {
    if (t % 64 == 0) std::fill_n(words(b, t), width_ + 1, 0);
    const Span keys = hull_of(list);
    queries_[b * p_.queries + t] = {keys, list.size < keys.size()};
    return !mark(list, keys, uint64_t{1} << t % 64, words(b, t));
  }

  bool fill() {
    allocate(p_.keys);
    const Scratch<int32_t> room(1, p_.slots + kLanes<int32_t>);
    std::atomic<bool> fits{true};
    run_tasks(p_.batch * tiles_, [&](int64_t task, int thread) {
      const int64_t b = task / tiles_, first = task % tiles_ * 64;
      for (int64_t t = first; t < std::min(first + 64, p_.queries) && fits; ++t) {
        if (!enter(b, t, Selection::of(p_, b, t, room.of(thread), nullptr))) fits = false;
      }
    });
    return fits;
  }

  // Lists that differ overflow a band within a few queries. One that spans a change of the tail's
  // runs holds two samples.
  bool fill_renumbered(double share) {
    allocate(2 * p_.slots);
    const int64_t bands = ceil_div(p_.queries, kBandQueries);
    bands_.resize(p_.batch * bands);
    const Scratch<int32_t> room(1, p_.slots + kLanes<int32_t>), numbers(1, p_.keys);
    std::atomic<bool> fits{true};
    std::atomic<int64_t> listed{0}, spanned{0};
    run_tasks(p_.batch * bands, [&](int64_t task, int thread) {
      const int64_t b = task / bands, band = bands - 1 - task % bands, first = band * kBandQueries;
      std::vector<int32_t>& keys = bands_[b * bands + band];
      int32_t* number = numbers.of(thread);
      if (fits) std::fill_n(number, p_.keys, -1);
      for (int64_t t = first; t < std::min(first + kBandQueries, p_.queries) && fits; ++t) {
        const Selection list = Selection::of(p_, b, t, room.of(thread), nullptr);
        for (int64_t i = 0; i < list.size; ++i) {
          int32_t& own = number[list.keys[i]];
          if (own < 0) own = static_cast<int32_t>(keys.size()), keys.push_back(list.keys[i]);
          list.keys[i] = own;
        }
        if (std::ssize(keys) > width_ || !enter(b, t, list)) return void(fits = false);
        listed += list.size, spanned += of(b, t).keys.size();
      }
    });
    return is_renumbered_ = fits && listed >= share * spanned;
  }

  const AttentionParams& p_;
  int64_t tiles_, width_ = 0;
  bool is_usable_ = true, is_renumbered_ = false;
  std::vector<std::vector<int32_t>> bands_;
  Buffer<uint64_t> words_;
  Buffer<Query> queries_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
