// What an indexer kernel is asked to do, on any device. The parameters choose the stages, and the
// job says what becomes of each finished row of scores.
#pragma once

#include <variant>

#include "csrc/head_group.h"
#include "csrc/mask.h"

namespace fulmen {

struct Operands {
  int64_t heads = 0, dim = 0;
  View q, k, w;  // [B,Sq,H,D], [B,Sk,D], [B,Sq,H]
  bool relu = true;
};

struct Gradients {
  View dq, dk, dw;  // all three or none
};

// A row of the teacher is kept as mass · exp(level). A given lse may lie far from the logits, as
// under a dominant sink, where the mass alone would leave fp32's range. Normalising cancels it.
constexpr double kNoLevel = -1e300;  // of a row to which no head has added

struct Teacher {
  int64_t heads = 0, kv_heads = 0, dim = 0;
  View q;    // [B,Sq,Ha,Da]
  View k;    // [B,Sk,Hkv,Da]
  View lse;  // [B,Ha,Sq], optional
  double scale = 0;
  HeadGroup group;  // optional
  // Indexer key s stands for the teacher's `pool_size` *tokens* from s · pool_size on. The teacher
  // is summed over heads and ranks token by token, and only then pooled.
  int64_t pool_size = 1;
  bool pools_by_max = false;

  // The query heads of one key head.
  FULMEN_HOST_DEVICE int64_t group_size() const { return kv_heads > 0 ? heads / kv_heads : 0; }

  FULMEN_HOST_DEVICE Span tokens(Span keys) const {
    return {keys.begin * pool_size, keys.end * pool_size};
  }
};

struct IndexerParams : Mask, Operands, Gradients {
  Teacher teacher;             // optional
  int64_t unscored_keys = 0;   // the job needs no scores for a range of at most so many keys
  bool deterministic = false;  // forbids floating-point atomics
};

// A job's results are contiguous, and have the type of the sums unless it says otherwise.
struct ScoresJob {
  View scores;  // [B,Sq,columns]
};

struct ScoresBackwardJob {
  View grad_scores;
};

struct LseJob {
  View lse;  // [B,Sq]
};

struct LseBackwardJob {
  View grad_lse;
};

// The candidates are the mask's blocks, each of which scores its best visible key.
struct TopkJob {
  int64_t topk = 0;
  View selected;                          // int32 [B,Sq,topk]
  int64_t keep_first = 0, keep_last = 0;  // candidates that are selected whatever their scores
};

enum class Reduction { kNone, kMean, kSum };

struct LossJob {
  View target;  // [B,Sq,columns]; absent where there is a teacher
  Reduction reduction = Reduction::kNone;
  View loss;        // [B,Sq] or one value; absent when only the gradients are wanted
  View grad_loss;   // the same shape; absent means 1
  View row_weight;  // [B,Sq]; absent means 1. A mean divides by that of the rows that see a key
};

struct GivenLseJob {
  View target, lse;  // [B,Sq,columns], [B,Sq]
  View softmax;      // the result, of the target's shape
  int64_t columns = 0;
  bool from_start = false;  // column 0 is a row's first visible key, rather than key 0
};

using IndexerJob = std::variant<ScoresJob, ScoresBackwardJob, LseJob, LseBackwardJob, TopkJob,
                                LossJob, GivenLseJob>;

// out = factor[0] · in, over `size` contiguous elements, with one rounding.
struct ScaleParams {
  View in, factor, out;
  int64_t size = 0;
};

}  // namespace fulmen
