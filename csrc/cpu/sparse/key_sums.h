// The keys' gradient while it is summed. A *stream* is one key head of one batch entry.
//
// A stream's sums live in a *slot* only until it is written, so a short one stays in the cache. A
// key's sums are cleared when they are first asked for, so the others cost nothing.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
class KeySums {
 public:
  class Slot {
   public:
    Slot(Matrix<T> sums, bool* is_used) : sums_(sums), is_used_(is_used) {}

    FULMEN_INLINE T* of(int64_t key) const {
      if (!is_used_[key]) {
        is_used_[key] = true;
        for (int64_t d = 0; d < sums_.stride; d += kLanes<T>) store(sums_[key] + d, Vec<T>{});
      }
      return sums_[key];
    }

    Matrix<T> of(Span keys) const {
      for (int64_t key = keys.begin; key < keys.end; ++key) of(key);
      return sums_.at(keys.begin, 0);
    }

   private:
    Matrix<T> sums_;
    bool* is_used_;
  };

  // `to` is [B,Sk,heads,dim], contiguous, or absent. A stream uses at most `most_used` keys.
  KeySums(const View& to, int64_t batch, int64_t keys, int64_t heads, int64_t dim, int64_t slots,
          double most_used)
      : to_(to),
        keys_(to && batch * heads > 0 ? keys : 0),
        heads_(heads),
        dim_(dim),
        width_(round_up(dim, kLanes<T>)),
        is_cleared_(2 * most_used < keys),
        sums_{slots, keys_, width_},
        is_used_{slots, keys_} {
    std::fill_n(is_used_.data(), slots * keys_, false);
    // Clearing all of it in order is faster than clearing most of it row by row.
    constexpr int64_t kBytes = 1 << 20;
    const int64_t bytes = is_cleared_ ? batch * keys_ * heads * dim * size_of(to.dtype) : 0;
    run_tasks_in_runs(ceil_div(bytes, kBytes), [&](int64_t task, int) {
      std::memset(to.data + task * kBytes, 0, std::min(kBytes, bytes - task * kBytes));
    });
  }

  Slot of(int64_t slot) const {
    return {{sums_.data() + slot * keys_ * width_, width_}, is_used_.data() + slot * keys_};
  }

  // Leaves the slot free for another stream. Outside a task, the threads share the work.
  void write(int64_t slot, int64_t stream) const {
    constexpr int64_t kKeys = 2048;
    run_tasks(ceil_div(keys_, kKeys), [&](int64_t task, int) {
      with_vectors<T>(to_.row(stream / heads_, 0, stream % heads_), [&](auto* first) {
        const int64_t dim = dim_, step = to_.leading[1], end = std::min(keys_, (task + 1) * kKeys);
        bool* is_used = &is_used_[slot * keys_];
        for (int64_t key = task * kKeys; key < end; ++key) {
          if (std::exchange(is_used[key], false)) {
            convert(sums_.data() + (slot * keys_ + key) * width_, 1, first + key * step, 1, dim);
          } else if (!is_cleared_) {
            for_each_vector<T>(dim, [=](auto at) { at.store(first + key * step, Vec<T>{}); });
          }
        }
      });
    });
  }

 private:
  View to_;
  int64_t keys_, heads_, dim_, width_;
  bool is_cleared_;
  Buffer<T> sums_;
  Buffer<bool> is_used_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
