// Lets tasks on several threads add to one gradient of the keys, in the tasks' order at each key.
// Each goes through its keys upwards, so a task follows a little behind the one before it.
#pragma once

#include "csrc/cpu/prelude.h"

namespace fulmen::cpu::FULMEN_ISA {

class OrderedSums {
 public:
  // keys_of(task) spans the keys that it adds to. The tasks must start in order.
  template <class KeysOf>
  OrderedSums(int64_t tasks, KeysOf keys_of) : left_{tasks}, oldest_(1, 1) {
    for (int64_t task = 0; task < tasks; ++task) {
      const Span keys = keys_of(task);
      new (&left_[task]) Left{keys.begin, keys.end};
    }
    for (int thread = 0; thread < thread_count(); ++thread) *oldest_.of(thread) = 0;
  }

  // Returns once no task from `first` up to this one has anything left to add to these keys.
  void wait(int64_t first, int64_t task, Span keys, int thread) const {
    int64_t& oldest = *oldest_.of(thread);
    oldest = std::max(oldest, first);
    while (oldest < task && left_[oldest].load().empty()) ++oldest;
    for (int64_t earlier = task - 1; earlier >= oldest; --earlier) {
      for (; !left_[earlier].load().overlap(keys).empty(); std::this_thread::yield()) {
        check_interrupt();
      }
    }
  }

  // The task will add nothing more before that key.
  void pass(int64_t task, int64_t key) const {
    left_[task].begin.store(std::min(key, left_[task].end), std::memory_order_release);
  }

 private:
  struct alignas(64) Left {
    std::atomic<int64_t> begin;
    int64_t end;

    Span load() const { return {begin.load(std::memory_order_acquire), end}; }
  };

  Buffer<Left> left_;
  Scratch<int64_t> oldest_;  // the first task that a thread may still have to wait for
};

}  // namespace fulmen::cpu::FULMEN_ISA
