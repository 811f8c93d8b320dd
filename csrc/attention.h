// What the attention kernels are asked to do, on any device and under any mask.
#pragma once

#include "csrc/mask.h"

namespace fulmen {

// The forward pass writes `out` and `lse`. The backward pass runs when `grad_out` is given, and
// writes the four gradients. It reads `out` and `lse` too. All results are contiguous.
struct AttentionParams : Mask {
  int64_t heads = 0, kv_heads = 0, dim = 0, value_dim = 0;
  View q, k, v;  // [B,Sq,Ha,Da], [B,Sk,Hkv,Da], [B,Sk,Hkv,Dv]
  View sink;     // [Ha], optional
  double scale = 0;
  bool deterministic = false;  // forbids floating-point atomics

  View out, lse;            // [B,Sq,Ha,Dv], [B,Ha,Sq]
  View grad_out, grad_lse;  // the same; an absent grad_lse is 0
  View dq, dk, dv;          // without dv, v is the first channels of k, and its gradient joins dk
  View dsink;               // [B,Ha,Sq]: each row's term, written where there is a sink

  // The query heads of one key head.
  FULMEN_HOST_DEVICE int64_t group() const { return kv_heads > 0 ? heads / kv_heads : 0; }
};

}  // namespace fulmen
