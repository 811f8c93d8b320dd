// Room for the products of a first sweep over the keys, which a second sweep reads in the same
// order.
#pragma once

#include "csrc/cpu/attention/row_run.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
class KeptProducts {
 public:
  class Sweep {
   public:
    Sweep(T* memory, int64_t slots, int64_t size) : next_(memory), left_(slots), size_(size) {}

    // Null once the room is used up: the second sweep then multiplies again.
    T* next() { return left_-- > 0 ? (next_ += size_) - size_ : nullptr; }

    bool has(int64_t slots) const { return left_ >= slots; }

   private:
    T* next_;
    int64_t left_, size_;
  };

  // Each thread has at most `wanted` slots of `size` values.
  KeptProducts(int64_t wanted, int64_t size)
      : slots_(std::min<int64_t>(wanted, kBytes / sizeof(T) / size)),
        size_(size),
        memory_(slots_, size) {}

  Sweep sweep(int thread) const { return {memory_.of(thread), slots_, size_}; }

 private:
  static constexpr int64_t kBytes = 16 << 20;

  int64_t slots_, size_;
  Scratch<T> memory_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
