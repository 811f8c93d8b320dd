// What follows the three products of an indexer's projection: the input's norm, the keys'
// LayerNorm, the rotation, w's bias and scale, and the write to a cache.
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

  // The finished q goes to `q_out`, and k to `cache`. They may be q and k, or have another dtype.
  View q_out, cache;  // [B,S,H,D], [pages,page_size,D]
  View slots;         // [B · S], numbered through the pages; without them, each page's last rows
  int64_t pages = 0, page_size = 0;

  // On CUDA, with so few tokens that launches outweigh them, the products are left to it too.
  struct Factors {
    View x, q_input;  // [B,S,hidden], [B,S,q_hidden]
    View wq, wk, ww;  // fp32
    int64_t q_hidden = 0;
  } factors;

  static constexpr double kLeastNorm = 1e-4;
  static constexpr int64_t kFewTokens = 32;

  // Without data for a slot outside the cache, as padding's is.
  FULMEN_HOST_DEVICE Row key_out(int64_t b, int64_t t) const {
    if (!slots) return cache.row(b, page_size - tokens + t);
    const int64_t slot = slots.row().integer(b * tokens + t);
    if (slot < 0 || slot >= pages * page_size) return {};
    return cache.row(slot / page_size, slot % page_size);
  }
};

}  // namespace fulmen
