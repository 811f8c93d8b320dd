// merge_attention: one softmax from two over disjoint keys. A branch whose lse is ±inf is empty,
// and its output may hold anything.
#pragma once

#include "csrc/view.h"

namespace fulmen {

// The backward pass runs when `grad_out` is given, and writes each branch's gradients instead of
// `out` and `lse`. All results are contiguous.
struct MergeParams {
  struct Branch {
    View out, lse;  // [B,Sq,Ha,Dv], [B,Ha,Sq]
    View d_out, d_lse;
  };

  int64_t batch = 0, queries = 0, heads = 0, dim = 0;
  Branch a, b;
  View out, lse;
  View grad_out, grad_lse;  // an absent grad_lse is 0
};

}  // namespace fulmen
