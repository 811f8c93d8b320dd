// Top-k for a narrow indexer over many keys, which scores few of them in fp32.
//
// The blocks that are best by their rough scores give a floor under the true k-th best score. Only
// a key whose rough score comes within its error of that floor can matter. Those are scored with
// the score stage's own arithmetic, so the selection is that stage's, bit for bit.
#pragma once

#include "csrc/cpu/indexer/rough_scores.h"
#include "csrc/cpu/indexer/scores.h"
#include "csrc/cpu/indexer/topk.h"

#if FULMEN_VECTOR_BYTES > 16
namespace fulmen::cpu::FULMEN_ISA {

class ScreenedTopk {
 public:
  // Rounding the keys must be repaid, and the error grows faster with the heads than the scores do.
  static bool may_pay(const IndexerParams& p, const TopkJob& job) {
    const int64_t chosen = job.topk - job.keep_first - job.keep_last;
    const bool is_narrow = p.heads >= 1 && p.heads <= RoughQuery::kMaxHeads && p.dim >= 32 &&
                           p.dim <= RoughRow::kMaxDim;
    if (!is_narrow || p.page_table || p.batch == 0 || p.queries < kUsesOfAKey || chosen == 0) {
      return false;
    }
    int64_t seen = 0;
    for (int64_t i = 0; i < kSamples; ++i) seen += p.visible(i % p.batch, sample(p, i)).size();
    seen /= kSamples;
    return seen >= std::max(kFewestKeys, kKeysForEachChosen * chosen) &&
           1.0 * seen * p.queries >= 1.0 * kUsesOfAKey * p.keys;
  }

  ScreenedTopk(const IndexerParams& p, const TopkJob& job)
      : p_(p),
        job_(job),
        keys_(p),
        stride_(keys_.tiles * kTile + 32),
        band_(clamp((4 << 20) / stride_, 8, kMostQueries)),
        words_(band_, p.heads * keys_.pairs),
        rough_(band_, stride_),
        rows_(4, stride_),
        operands_(p.heads + kTileKeys, round_up(p.dim, kLanes<float>)),
        products_(p.heads + 1, kTileKeys) {}

  // False, with little done, if a few queries show that too many keys would be scored twice.
  bool run() const {
    if (keys_.scale == 0) return false;
    std::atomic<int64_t> seen{0}, rescored{0};
    run_tasks(kSamples, [&](int64_t i, int thread) {
      const int64_t b = i % p_.batch, t = sample(p_, i);
      seen += p_.visible(b, t).size(), rescored += run_band(b, {t, t + 1}, thread);
    });
    if (rescored * kKeysForEachRescored > seen) return false;
    const int64_t bands = ceil_div(p_.queries, band_);
    run_tasks(p_.batch * bands, [&](int64_t task, int thread) {
      const int64_t first = (bands - 1 - task % bands) * band_;  // the longest causal rows first
      run_band(task / bands, {first, std::min(p_.queries, first + band_)}, thread);
    });
    return true;
  }

 private:
  static constexpr int64_t kTile = RoughKeys::kTile, kMostQueries = 32;
  static constexpr int64_t kSamples = 16, kUsesOfAKey = 100, kFewestKeys = 2048;
  // Where the two ways took equally long. With far fewer keys, screening is twice as slow.
  static constexpr int64_t kKeysForEachChosen = FULMEN_VECTOR_BYTES == 64 ? 96 : 48;
  static constexpr int64_t kKeysForEachRescored = 4;

  static int64_t sample(const Mask& p, int64_t i) {
    return p.queries * (2 * i + 1) / (2 * kSamples);
  }

  // Returns how many keys were scored in fp32.
  int64_t run_band(int64_t b, Span queries, int thread) const {
    RoughQuery rounded[kMostQueries];
    Span tiles[kMostQueries], all;
    const Matrix<int16_t> rough{rough_.of(thread), stride_};
    for (int64_t i = 0; i < queries.size(); ++i) {
      const KeyList row = p_.list(b, queries.begin + i);
      if (row.seen_blocks.size() <= job_.topk) continue;
      all = all.hull(tiles[i] = {row.seen.begin / kTile, ceil_div(row.seen.end, kTile)});
      rounded[i].set(p_, keys_, b, queries.begin + i,
                     words_.of(thread) + i * p_.heads * keys_.pairs);
    }
    for (int64_t tile = all.begin; tile < all.end; ++tile) {
      if (tile % kTilesPerCheck == 0) check_interrupt();
      for (int64_t i = 0; i < queries.size(); ++i) {
        if (tiles[i].contains(tile)) rounded[i].score(keys_.tile(b, tile), rough[i] + tile * kTile);
      }
    }
    int64_t rescored = 0;
    for (int64_t i = 0; i < queries.size(); ++i) {
      rescored += select(b, queries.begin + i, rounded[i], rough[i], thread);
    }
    return rescored;
  }

  int64_t select(int64_t b, int64_t t, const RoughQuery& query, const int16_t* rough,
                 int thread) const {
    const KeyList own = p_.list(b, t);
    const Matrix<float> rows{rows_.of(thread), stride_};
    float* scores = rows[0];
    const bool keeps_all = own.seen_blocks.size() <= job_.topk;
    for (int64_t i = 0, size = keeps_all ? 0 : own.seen.size(); i < size; ++i) {
      scores[i] = rough[own.seen.begin + i];
    }
    select_blocks<float>(p_, job_, {b, t, own.seen.size(), 0, nullptr, scores, rows[1], rows[2]});
    if (keeps_all) return 0;

    int32_t* chosen = reinterpret_cast<int32_t*>(job_.selected.row(b, t).data) + job_.keep_first;
    const int64_t count = job_.topk - job_.keep_first - job_.keep_last;
    auto *listed = reinterpret_cast<int32_t*>(rows[1]),
         *ranks = reinterpret_cast<int32_t*>(rows[2]);
    for (int64_t i = 0; i < count; ++i) {
      const Span keys = own.blocks.keys_of(chosen[i], own.seen);
      listed[i] = std::max_element(rough + keys.begin, rough + keys.end) - rough;
    }
    rescore(b, t, listed, count, scores, thread);
    const double lowest = -max_over<float>(count, [=](auto at) { return -at.load(scores); });
    const double floor = query.scale == 0 ? -1 : std::floor(lowest * query.scale - query.error) - 1;

    const Span blocks = own.seen_blocks;
    const Span between{own.blocks.keys_of(blocks.begin + job_.keep_first, own.seen).begin,
                       own.blocks.keys_of(blocks.end - job_.keep_last - 1, own.seen).end};
    const int64_t survivors = list_above(rough, between, std::max(floor, -32768.0), listed);
    rescore(b, t, listed, survivors, scores, thread);
    rank_scores(scores, survivors, ranks);
    const int64_t candidates = best_of_each_block(own.blocks, survivors, listed, ranks);
    std::iota(chosen, chosen + count, 0);
    if (candidates > count) {
      select_topk<float>(ranks, candidates, count, reinterpret_cast<int32_t*>(rows[3]), chosen);
    }
    for (int64_t i = 0; i < count; ++i) chosen[i] = listed[chosen[i]];
    return count + survivors;
  }

  // The row has room for a vector past its last key.
  static int64_t list_above(const int16_t* rough, Span keys, int16_t floor, int32_t* listed) {
    int64_t count = 0;
    for (int64_t first = keys.begin; first < keys.end; first += 32) {
      const auto above = [&](int64_t i) { return load(rough + first + i) > floor; };
#if FULMEN_VECTOR_BYTES == 64
      uint32_t bits = _mm512_movepi16_mask(__m512i(above(0)));
#else
      const __m256i bytes = _mm256_packs_epi16(__m256i(above(0)), __m256i(above(16)));
      uint32_t bits = _mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, 0b11011000));
#endif
      if (keys.end - first < 32) bits &= (1u << (keys.end - first)) - 1;
      // Most words have no more than two, which then cost no branch.
      const int64_t end = count + __builtin_popcount(bits);
      for (int i = 0; i < 2 || count < end; ++i, bits &= bits - 1) {
        listed[count++] = static_cast<int32_t>(first + _tzcnt_u32(bits));
      }
      count = end;
    }
    return count;
  }

  // Turns ascending keys and their ranks into blocks and theirs, in place.
  static int64_t best_of_each_block(Blocks blocks, int64_t keys, int32_t* listed, int32_t* ranks) {
    if (blocks.size == 1 && blocks.start == 0) return keys;
    const auto start = static_cast<uint32_t>(blocks.start),
               size = static_cast<uint32_t>(blocks.size);
    int64_t last = -1;
    int32_t block = -1, best = 0;
    for (int64_t i = 0; i < keys; ++i) {
      const auto own = static_cast<int32_t>((listed[i] - start) / size);
      best = std::max(ranks[i], own == block ? best : INT32_MIN), last += own != block;
      listed[last] = block = own, ranks[last] = best;
    }
    return last + 1;
  }

  void rescore(int64_t b, int64_t t, const int32_t* listed, int64_t count, float* scores,
               int thread) const {
    const Matrix<float> heads{operands_.of(thread), round_up(p_.dim, kLanes<float>)};
    const Strips<float> keys{heads[p_.heads], p_.dim * kStrip<float>};
    float *products = products_.of(thread), *weights = products + p_.heads * kTileKeys;
    read_row(p_.w.row(b, t), p_.heads, weights);
    for (int64_t h = 0; h < p_.heads; ++h) read_row(p_.q.row(b, t, h), p_.dim, heads[h]);
    const auto key = [&](int64_t i) { return p_.k.row(b, listed[std::min(i, count - 1)]); };
    for (int64_t first = 0; first < count; first += kTileKeys) {
      for (int64_t i = 0; i < kTileKeys; i += kLanes<float>) {
        for (int j = 0; j < kLanes<float>; ++j) prefetch_row(key(first + i + j + 32), p_.dim);
        pack_columns([&](int64_t j) { return key(first + i + j); }, kLanes<float>, p_.dim,
                     Strips<float>{keys.at(0, i), keys.stride});
      }
      multiply<float>(p_.heads, kTileKeys, p_.dim, heads, keys, {products, kTileKeys}, false);
      add_heads<false>(ScoreFunction<float>(p_), products, weights, p_.heads, false, scores + first,
                       nullptr);
    }
  }

  const IndexerParams& p_;
  const TopkJob& job_;
  RoughKeys keys_;
  int64_t stride_, band_;
  Scratch<uint32_t> words_;
  Scratch<int16_t> rough_;
  Scratch<float> rows_, operands_, products_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
#endif
