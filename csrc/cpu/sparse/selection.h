// The operands of a product over selected keys.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

// The keys that a query sees, as a list without empty slots.
struct Selection {
  int64_t *keys, *slots;
  int64_t size = 0;

  // `memory` holds two values for each of the mask's columns.
  Selection(const Mask& mask, int64_t b, int64_t t, int64_t* memory)
      : keys(memory), slots(memory + mask.columns()) {
    const KeyList listed = mask.list(b, t);
    const Span range = mask.indices ? Span{} : listed.seen;
    for (; size < range.size(); ++size) keys[size] = slots[size] = range.begin + size;
    for (int64_t slot = 0; slot < mask.slots; ++slot) {
      keys[size] = listed.key(slot);
      slots[size] = slot;
      size += keys[size] >= 0;
    }
  }

  // Each key as the `pool_size` tokens that it stands for.
  Selection tokens(int64_t pool_size, int64_t* memory) const {
    if (pool_size == 1) return *this;
    Selection all = *this;
    all.keys = memory, all.size = size * pool_size;
    for (int64_t i = 0; i < size; ++i) {
      std::iota(memory + i * pool_size, memory + (i + 1) * pool_size, keys[i] * pool_size);
    }
    return all;
  }
};

// Rows of `dim` elements: some heads of one position, or one head of all positions.
struct Rows {
  MatrixView matrix;
  int64_t count, dim;
};

inline Rows heads_of(const View& x, int64_t b, int64_t t, Span heads, int64_t dim) {
  return {{x.row(b, t, heads.begin).data, x.dtype, x.leading[2], x.stride}, heads.size(), dim};
}

inline Rows keys_of(const View& x, int64_t b, int64_t head, int64_t count, int64_t dim) {
  return {{x.row(b, 0, head).data, x.dtype, x.leading[1], x.stride}, count, dim};
}

// A value for each head and selected key.
template <class T>
class PerSlot {
 public:
  PerSlot(int64_t heads, int64_t slots)
      : stride_(round_up(slots, 64) + 16), scratch_(heads, stride_) {}
  Matrix<T> of(int thread) const { return {scratch_.of(thread), stride_}; }

 private:
  int64_t stride_;
  Scratch<T> scratch_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
