// Chooses the attention kernel.
#pragma once

#include "csrc/cpu/attention/backward.h"
#include "csrc/cpu/attention/forward.h"
#include "csrc/cpu/sparse/attention.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
void attention_in(const AttentionParams& p) {
  // A decoding step has too few rows to fill a vector's lanes.
  const bool is_step = p.queries * p.group() <= (p.queries == 1 ? kFewHeads : 3);
  const KeyTable table(p);
  if (is_step || !table.is_usable()) {
    return with_listed_word<T>(p.q.dtype, p.group(),
                               [&](auto word) { SparseAttention<decltype(word)>(p).run(); });
  }
  with_word<T>(p.q.dtype, [&](auto word) {
    using Word = decltype(word);
    p.grad_out ? AttentionBackward<Word>(p, table).run() : AttentionForward<Word>(p, table).run();
  });
}

inline void attention(const AttentionParams& p) {
  const double rows = 1.0 * p.batch * p.queries * p.heads,
               keys = 1.0 * p.batch * p.keys * p.kv_heads;
  const double per_channel = rows * (p.columns() + 16) / 12 + keys * (p.grad_out ? 0.25 : 0);
  const SerialIfSmall serial(per_channel * (p.dim + p.value_dim + 16) * (p.grad_out ? 3 : 1));
  p.q.dtype == Dtype::kFloat64 ? attention_in<double>(p) : attention_in<float>(p);
}

}  // namespace fulmen::cpu::FULMEN_ISA
