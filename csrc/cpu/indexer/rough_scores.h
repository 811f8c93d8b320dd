// Scores from 8-bit queries and keys, as 16-bit integers, with a bound on their error.
//
// Both are scaled to a length of about 181, so that by Cauchy-Schwarz every q·k fits 16 bits, and
// its partial sums may wrap around. A vector then takes four times as many products as in fp32.
#pragma once

#include "csrc/cpu/simd/convert.h"

#if FULMEN_VECTOR_BYTES > 16
namespace fulmen::cpu::FULMEN_ISA {

using Shorts = Vec<int16_t>;

// Each lane's two unsigned bytes of a times its two signed bytes of b, summed.
FULMEN_INLINE Vec<uint16_t> multiply_byte_pairs(Shorts a, Shorts b) {
#if FULMEN_VECTOR_BYTES == 64
  return Vec<uint16_t>(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
  return Vec<uint16_t>(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
}

// a · b / 2^15, rounded.
FULMEN_INLINE Shorts multiply_fraction(Shorts a, Shorts b) {
#if FULMEN_VECTOR_BYTES == 64
  return Shorts(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
#else
  return Shorts(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
#endif
}

// One head of a query, or one key.
struct RoughRow {
  static constexpr int64_t kMaxDim = 256;

  float values[kMaxDim];
  int64_t dim;

  RoughRow(Row row, int64_t dim) : dim(dim) { read_row(row, dim, values); }

  float length() const {
    return std::sqrt(
        sum_over<float>(dim, [&](auto at) { return at.load(values) * at.load(values); }));
  }

  float largest() const {
    return max_over<float>(dim, [&](auto at) { return max(at.load(values), -at.load(values)); });
  }

  // Scales the values and rounds them to integers. Returns the length of what that changed.
  float round(float scale) {
    constexpr float kDropsFractions = 0x1.8p23f;
    return std::sqrt(sum_over<float>(dim, [&](auto at) {
      const Vec<float> scaled = rounded_product(at.load(values), scale);
      const Vec<float> whole = (scaled + kDropsFractions) - kDropsFractions;
      at.store(values, whole);
      return (whole - scaled) * (whole - scaled);
    }));
  }

  uint32_t pair(int64_t i, int offset) const {
    const auto byte = [&](int64_t d) {
      return static_cast<uint8_t>((d < dim ? static_cast<int>(values[d]) : 0) + offset);
    };
    return byte(2 * i) | byte(2 * i + 1) << 8;
  }

  // No product or sum of such lengths leaves fp32's normal range. False for NaN.
  static bool is_moderate(double length) { return length > 1e-9 && length < 1e9; }
};

// Every key, plus 128, as [tile][pair of channels][key].
class RoughKeys {
 public:
  static constexpr int64_t kVectors = 4, kTile = kVectors * kLanes<int16_t>;

  explicit RoughKeys(const IndexerParams& p)
      : pairs(ceil_div(p.dim, 2)), tiles(ceil_div(p.keys, kTile)), p_(p) {
    std::atomic<bool> is_finite{true};
    const auto [longest, largest] = highest_of_keys([&](RoughRow& key, uint16_t*) {
      const float length = key.length();
      if (!std::isfinite(length)) is_finite = false;
      return std::pair{length, key.largest()};
    });
    if (!is_finite || !RoughRow::is_moderate(longest)) return;
    scale = std::min(181 / longest, 127 / largest);
    bytes_ = {p.batch, tiles, pairs, kTile};
    std::tie(error, length) = highest_of_keys([&](RoughRow& key, uint16_t* to) {
      const float changed = key.round(scale);
      for (int64_t i = 0; i < pairs; ++i) to[i * kTile] = key.pair(i, 128);
      return std::pair{changed, key.length()};
    });
  }

  const uint16_t* tile(int64_t b, int64_t number) const { return &bytes_[offset(b, number)]; }

  int64_t pairs, tiles;
  float scale = 0;              // 0 if the keys cannot be rounded
  float length = 0, error = 0;  // the longest of the rounded keys, and of their changes

 private:
  int64_t offset(int64_t b, int64_t tile) const { return (b * tiles + tile) * pairs * kTile; }

  // The last tile is filled with the last key.
  template <class Measure>
  std::pair<float, float> highest_of_keys(Measure measure) const {
    const Scratch<float> highest(1, 2);
    for (int thread = 0; thread < thread_count(); ++thread) fill(highest.of(thread), 2, 0.f);
    run_tasks_in_runs(p_.batch * tiles, [&](int64_t task, int thread) {
      const int64_t b = task / tiles, first = task % tiles * kTile;
      float* own = highest.of(thread);
      for (int64_t i = 0; i < kTile; ++i) {
        RoughRow key(p_.k.row(b, std::min(first + i, p_.keys - 1)), p_.dim);
        const auto [x, y] = measure(key, scale ? &bytes_[offset(b, task % tiles) + i] : nullptr);
        own[0] = std::max(own[0], x), own[1] = std::max(own[1], y);
      }
    });
    std::pair<float, float> all;
    for (int thread = 0; thread < thread_count(); ++thread) {
      all = {std::max(all.first, highest.of(thread)[0]),
             std::max(all.second, highest.of(thread)[1])};
    }
    return all;
  }

  const IndexerParams& p_;
  Buffer<uint16_t> bytes_;
};

// Its rough score of a key differs from `scale` times the fp32 one by at most `error`.
class RoughQuery {
 public:
  static constexpr int64_t kMaxHeads = 8;

  // `room` takes a word for each head and pair of channels.
  void set(const IndexerParams& p, const RoughKeys& keys, int64_t b, int64_t t, uint32_t* room) {
    constexpr float kLargestProduct = 32700, kLargestValue = 64;  // two products fit 16 bits
    heads_ = p.heads, pairs_ = keys.pairs, words_ = room, floor_ = p.relu ? 0 : INT16_MIN;
    double weights[kMaxHeads], total = 0, weighted_error = 0;
    bool is_moderate = true;
    for (int64_t h = 0; h < heads_; ++h) {
      RoughRow head(p.q.row(b, t, h), p.dim);
      const float length = head.length(), weight = read_value<float>(p.w.row(b, t), h);
      is_moderate &=
          RoughRow::is_moderate(length) && (weight == 0 || RoughRow::is_moderate(std::abs(weight)));
      if (!is_moderate) break;
      const float longest = kLargestProduct / keys.length - std::sqrt(0.25f * p.dim);
      const float own = std::min(longest / length, kLargestValue / head.largest());
      const float changed = head.round(own);
      for (int64_t i = 0; i < pairs_; ++i) room[h * pairs_ + i] = head.pair(i, 0) * 0x10001;
      const float sum = sum_over<float>(p.dim, [&](auto at) { return at.load(head.values); });
      starts_[h] = static_cast<uint16_t>(-128 * static_cast<int>(sum));
      weights[h] = weight / (1.0 * own * keys.scale), total += std::abs(weights[h]);
      weighted_error += std::abs(weights[h]) * (changed * keys.length + own * length * keys.error);
    }
    if (!is_moderate || total == 0) {  // then any key may be among the best
      heads_ = 0, scale = 0, error = 1;
      return;
    }
    scale = 32767 / (32768 * total);
    for (int64_t h = 0; h < heads_; ++h) weights_[h] = std::lround(32768 * scale * weights[h]);
    // Each head rounds its weight and its term. The last 2 cover all of fp32's own rounding.
    error = scale * weighted_error + heads_ + 2;
  }

  void score(const uint16_t* tile, int16_t* scores) const {
    Shorts sums[kVectors] = {};
    int64_t h = 0;
    for (; h + 2 <= heads_; h += 2) add_heads<2>(tile, h, sums);
    if (h < heads_) add_heads<1>(tile, h, sums);
    FULMEN_UNROLL
    for (int v = 0; v < kVectors; ++v) store(scores + v * kLanes<int16_t>, sums[v]);
  }

  double scale, error;

 private:
  static constexpr int kVectors = RoughKeys::kVectors;

  template <int Heads>
  FULMEN_INLINE void add_heads(const uint16_t* tile, int64_t first,
                               Shorts (&sums)[kVectors]) const {
    Vec<uint16_t> products[Heads][kVectors];
    FULMEN_UNROLL
    for (int i = 0; i < Heads * kVectors; ++i) {
      products[i / kVectors][i % kVectors] = splat(starts_[first + i / kVectors]);
    }
    const uint32_t* words = words_ + first * pairs_;
    _Pragma("GCC unroll 1") for (int64_t i = 0; i < pairs_; ++i, tile += RoughKeys::kTile) {
      FULMEN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Shorts keys = in_register(Shorts(load(tile + v * kLanes<int16_t>)));
        FULMEN_UNROLL
        for (int h = 0; h < Heads; ++h) {
          products[h][v] += multiply_byte_pairs(keys, Shorts(splat(words[h * pairs_ + i])));
        }
      }
    }
    FULMEN_UNROLL
    for (int i = 0; i < Heads * kVectors; ++i) {
      const Shorts product = Shorts(products[i / kVectors][i % kVectors]), floor = splat(floor_);
      sums[i % kVectors] += multiply_fraction(product > floor ? product : floor,
                                              splat(weights_[first + i / kVectors]));
    }
  }

  int64_t heads_, pairs_;
  const uint32_t* words_;
  int16_t floor_, weights_[kMaxHeads];
  uint16_t starts_[kMaxHeads];  // they cancel the 128 that each key's channels were given
};

}  // namespace fulmen::cpu::FULMEN_ISA
#endif
