// Readies the backward pass of attention, under either mask, from `out` and `lse`.
#pragma once

#include "csrc/attention.h"
#include "csrc/cuda/block.cuh"

namespace fulmen::cuda {

// What the backward pass needs of one head of one query.
template <class T>
struct alignas(16) QueryState {
  int begin, end;  // of its range of keys
  T lse, delta;    // delta = out · grad_out - grad_lse
};

// A warp for each of [B][head][query]. It also writes the sink's gradient.
template <class T>
FULMEN_KERNEL(kThreads)
find_query_states(const AttentionParams p, QueryState<T>* states) {
  const int64_t row = warp_in_grid();
  if (row >= p.batch * p.heads * p.queries) return;
  const int64_t t = row % p.queries, head = row / p.queries % p.heads;
  const int64_t b = row / p.queries / p.heads;
  const Span keys = p.visible(b, t);
  T delta = 0;
  for (int64_t d = lane_index(); d < p.value_dim && !keys.empty(); d += 32) {
    delta += read<T>(p.out.row(b, t, head), d) * read<T>(p.grad_out.row(b, t, head), d);
  }
  delta = reduce_lanes<32>(delta, Add{});
  if (lane_index() != 0) return;
  if (p.grad_lse) delta -= read<T>(p.grad_lse.row(b, head), t);
  const T lse = read<T>(p.lse.row(b, head), t);
  const T sink = p.sink ? read<T>(p.sink.row(), head) : -infinity<T>();
  write(p.dsink.row(b, head), t, sink == -infinity<T>() ? 0 : -exp(sink - lse) * delta);
  // A grad_out that is not finite reaches dv through the weights, as its copy holds 0.
  states[row] = {static_cast<int>(keys.begin), static_cast<int>(keys.end),
                 (lse == -infinity<T>() ? 0 : lse) + (delta - delta), delta};
}

}  // namespace fulmen::cuda
