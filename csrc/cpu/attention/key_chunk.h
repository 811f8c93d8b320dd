// A thread's copy of one chunk of keys or values, as the left operand of attention's products.
#pragma once

#include "csrc/cpu/attention/row_run.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class KeyChunk {
  using T = Accumulator<Word>;
  static constexpr int64_t kChunkWords = kChunkKeys / kPerWord<Word>;

 public:
  enum Layout { kByKey = 1, kByChannel = 2 };

  // `x` is [B,Sk,Hkv,dim].
  KeyChunk(const AttentionParams& p, const View& x, int64_t dim, int layouts)
      : p_(p),
        x_(x),
        dim_(dim),
        width_(round_up(dim, kLanes<T>)),
        layouts_(layouts),
        by_key_(layouts & kByKey ? kChunkKeys : 0, padded_words<Word>(dim)),
        by_channel_(layouts & kByChannel ? dim : 0, kChunkWords),
        staging_(layouts & kByChannel ? kLanes<Word> : 0, width_),
        rows_(kPerWord<Word>, width_),
        is_finite_(1, kChunkKeys) {}

  // The others then count keys from the first of these.
  void copy(int64_t stream, Span keys, int thread) const {
    const int64_t count = keys.size();
    const int64_t b = stream / p_.kv_heads, head = stream % p_.kv_heads;
    const auto source = [&](int64_t i) { return x_.row(b, keys.begin + i, head); };
    const auto prefetch = [&](int64_t i) {
      if (keys.begin + i + kRowsAhead < p_.keys) prefetch_row(source(i + kRowsAhead), dim_);
    };
    for (int64_t i = 0; i < count && layouts_ & kByKey; ++i) {
      prefetch(i);
      read_words(source(i), dim_, by_key(i, thread).data);
    }
    if (!(layouts_ & kByChannel)) return;
    const Matrix<Word> staged{staging_.of(thread), width_};
    const Matrix<T> parts{rows_.of(thread), width_};
    fill(parts.data, kPerWord<Word> * width_, T{});
    for (int64_t word = 0; word < words_for<Word>(count); ++word) {
      for (int64_t part = 0, i = word * kPerWord<Word>; part < kPerWord<Word>; ++part, ++i) {
        if (!(layouts_ & kByKey)) prefetch(i);
        i < count ? read_row(source(i), dim_, parts[part]) : fill(parts[part], width_, T{});
        is_finite_.of(thread)[i] = make_finite(parts[part], width_);
      }
      const int64_t row = word % kLanes<Word>;
      for (int64_t d = 0; d < width_; d += kLanes<T>) {
        Vec<T> values[kPerWord<Word>];
        for (int part = 0; part < kPerWord<Word>; ++part) values[part] = load(parts[part] + d);
        store(staged[row] + d, join_words<Word>(values));
      }
      if (row + 1 == kLanes<Word> || word + 1 == words_for<Word>(count)) {
        transpose(staged, row + 1, dim_, by_channel(0, thread).at(0, word - row));
      }
    }
  }

  // Asks for the `part`-th of `parts` of the chunk after `keys`. Its rows lie far apart, and would
  // otherwise be waited for one by one.
  void prefetch_next(int64_t stream, Span keys, int64_t part, int64_t parts) const {
    const int64_t count = std::min(kChunkKeys, p_.keys - keys.end);
    const int64_t b = stream / p_.kv_heads, head = stream % p_.kv_heads;
    for (int64_t i = count * part / parts; i < count * (part + 1) / parts; ++i) {
      prefetch_row(x_.row(b, keys.end + i, head), dim_);
    }
  }

  // [key][channel], from that key on.
  Matrix<Word> by_key(int64_t key, int thread) const {
    return Matrix<Word>{by_key_.of(thread), padded_words<Word>(dim_)}.at(key, 0);
  }

  // [channel][key], from that even key on. NaN and inf are 0 here, or 0 · NaN would spoil the rows
  // that do not see them.
  Matrix<Word> by_channel(int64_t key, int thread) const {
    return {by_channel_.of(thread) + key / kPerWord<Word>, kChunkWords};
  }

  // Whether by_channel() holds that key's true values.
  bool is_finite(int64_t key, int thread) const { return is_finite_.of(thread)[key]; }

 private:
  static bool make_finite(T* row, int64_t width) {
    return 0 == sum_over<T>(width, [=](auto at) {
             const Vec<T> value = at.load(row);
             at.store(row, finite_or_zero(value));
             return value - value;
           });
  }

  const AttentionParams& p_;
  View x_;
  int64_t dim_, width_;
  int layouts_;
  Scratch<Word> by_key_, by_channel_, staging_;
  Scratch<T> rows_;
  Scratch<bool> is_finite_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
