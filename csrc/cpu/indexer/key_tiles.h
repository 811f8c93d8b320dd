// Keys as the right operand of a product with queries, one tile at a time.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class KeyTiles {
 public:
  // `k` is [B,Sk,heads,dim]. Keys that are `reused` are packed once, by prepare(); the others (a
  // decoding step) when asked for, which spares a copy of them all.
  KeyTiles(const IndexerParams& p, const Plan& plan, View k, int64_t heads, int64_t dim,
           bool reused, int64_t pool_size = 1)
      : mask_(p),
        plan_(plan),
        k_(k),
        pool_size_(pool_size),
        keys_(p.keys * pool_size),
        heads_(heads),
        dim_(dim),
        words_(words_for<Word>(dim)),
        tiles_(plan.max_tiles * pool_size),
        reused_(reused),
        current_(words_, kTileKeys),
        all_{reused ? plan.max_batches : 0, heads, tiles_, words_, kTileKeys} {}

  // Packs the batch entries that start in this block, over those that earlier blocks are done with.
  // Short sequences thus stay in the cache.
  void prepare(const Block& block) const {
    const int64_t first = block.batches().begin + (block.bands.front().first > 0);
    if (!reused_ || first == block.batches().end) return;
    run_tasks((block.batches().end - first) * tiles_, [&](int64_t task, int thread) {
      const int64_t b = first + task / tiles_, tile = first_tile(b) + task % tiles_;
      if (tile >= plan_.tiles(b).end * pool_size_) return;
      for (int64_t head = 0; head < heads_; ++head) pack(b, head, tile, thread);
    });
  }

  Strips<Word> get(int64_t b, int64_t head, int64_t tile, int thread) const {
    if (!reused_) pack(b, head, tile, thread);
    return place(b, head, tile, thread);
  }

 private:
  int64_t first_tile(int64_t b) const { return plan_.tiles(b).begin * pool_size_; }

  Strips<Word> place(int64_t b, int64_t head, int64_t tile, int thread) const {
    const int64_t index = (b % plan_.max_batches * heads_ + head) * tiles_ + tile - first_tile(b);
    return {reused_ ? all_.data() + index * words_ * kTileKeys : current_.of(thread),
            words_ * kStrip<Word>};
  }

  void pack(int64_t b, int64_t head, int64_t tile, int thread) const {
    const int64_t first = tile * kTileKeys;
    const KeyPlaces places = mask_.places(b);
    const Strips<Word> to = place(b, head, tile, thread);
    const int64_t count = clamp(keys_ - first, 0, kTileKeys);
    pack_columns([&](int64_t i) { return places.row(k_, first + i, head); }, count, dim_, to);
    // The products cover whole sixteens of keys.
    for (int64_t i = round_up(count, kLanes<Word>); i < round_up(count + !count, 16);
         i += kLanes<Word>) {
      for (int64_t word = 0; word < words_; ++word) store(to.at(word, i), Vec<Word>{});
    }
  }

  const Mask& mask_;
  const Plan& plan_;
  View k_;
  int64_t pool_size_, keys_, heads_, dim_, words_, tiles_;
  bool reused_;
  Scratch<Word> current_;
  Buffer<Word> all_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
