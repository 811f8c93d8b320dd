// What follows the three products of an indexer's projection, in place: the input's norm, the keys'
// LayerNorm, the rotation, and w's bias and scale.
#pragma once

#include "csrc/view.h"

namespace fulmen {

struct ProjectionParams {
  int64_t batch = 0, tokens = 0, hidden = 0, heads = 0, dim = 0, pairs = 0;
  View q, k, w;  // [B,S,H,D], [B,S,D], [B,S,H], contiguous
  // Optional, [B,S,hidden]. Its norm is applied to the products, which are much narrower.
  View x;
  bool q_is_of_x = true;
  View gain, shift, bias;  // [D], [D], and optionally [H]
  View cos, sin;           // [B,S,pairs]
  bool interleaved = false;
  double eps = 0, w_scale = 0;

  static constexpr double kLeastNorm = 1e-4;
};

}  // namespace fulmen
