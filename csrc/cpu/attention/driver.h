// Chooses the attention kernel.
#pragma once

#include "csrc/cpu/attention/backward.h"
#include "csrc/cpu/attention/forward.h"
#include "csrc/cpu/sparse/attention.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
void attention_in(const AttentionParams& p) {
  // In a decoding step, transposing the values would cost more than using them.
  if (p.indices || (!p.grad_out && p.queries * p.group() <= 8)) {
    return with_listed_word<T>(p.q.dtype, p.group(),
                               [&](auto word) { SparseAttention<decltype(word)>(p).run(); });
  }
  with_word<T>(p.q.dtype, [&](auto word) {
    using Word = decltype(word);
    p.grad_out ? AttentionBackward<Word>(p).run() : AttentionForward<Word>(p).run();
  });
}

inline void attention(const AttentionParams& p) {
  p.q.dtype == Dtype::kFloat64 ? attention_in<double>(p) : attention_in<float>(p);
}

}  // namespace fulmen::cpu::FULMEN_ISA
