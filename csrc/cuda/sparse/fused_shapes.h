// The sizes that the fused kernels over selected keys are compiled for, and the choice among them.
#pragma once

#include <tuple>

#include "csrc/attention.h"
#include "csrc/cuda/runtime.h"
#include "csrc/cuda/storage.h"

namespace fulmen::cuda {

enum class FusedPass { kLogits, kForward, kBackward };

// A block of `Warps` owns one query and up to `Heads` heads of one key head, and takes `Keys` slots
// at a time. Shared memory holds the heads, `Stages` tiles of keys, and the weights between them.
template <FusedPass Pass, int Dim, int Heads, int Keys, int Warps, int Stages = 2>
struct FusedShape {
  static constexpr FusedPass kPass = Pass;
  static constexpr int kDim = Dim, kHeads = Heads, kKeys = Keys, kWarps = Warps, kStages = Stages;
  static constexpr int kBlockThreads = 32 * Warps;
  // The wide heads are latents, whose first 512 channels are the values.
  static constexpr bool kIsLatent = Dim >= 512, kIsBackward = Pass == FusedPass::kBackward;
  static constexpr int kValueDim = kIsLatent ? 512 : Dim;
  // For the logits, a warp takes 16 heads and a part of the keys.
  static constexpr int kKeyParts = Warps / (Heads / 16), kWarpKeys = Keys / kKeyParts;

  static constexpr int kWeightColumns = round_up(kIsBackward ? 2 * Keys : Keys, 64);
  static constexpr int kStageBytes = 2 * Keys * (kIsLatent ? Dim : 2 * Dim);
  static constexpr int kGradOutAt = 2 * Heads * Dim;
  static constexpr int kStagesAt = kGradOutAt + (kIsBackward ? 2 * Heads * kValueDim : 0);
  static constexpr int kWeightsAt = kStagesAt + Stages * kStageBytes;
  static constexpr int kPerHeadAt = kWeightsAt + 2 * Heads * kWeightColumns;
  static constexpr int kKeysAt = kPerHeadAt + 4 * Heads * (kKeyParts + 1);
  static constexpr int kSharedBytes = kKeysAt + 4 * (3 * Keys + 6);

  static int64_t blocks_for_a_query(const AttentionParams& p) {
    return p.kv_heads * ceil_div(p.group(), Heads);
  }
};

// In the order of preference. Those of one size fit 227, 163 and 99 KiB of shared memory.
template <FusedPass Pass, int Dim>
using LatentShapes = std::conditional_t<
    Pass == FusedPass::kBackward,
    std::tuple<FusedShape<Pass, Dim, 64, 32, 8>, FusedShape<Pass, Dim, 32, 32, 4>,
               FusedShape<Pass, Dim, 16, 32, 4, 1>>,
    std::tuple<FusedShape<Pass, Dim, 64, 64, 8>, FusedShape<Pass, Dim, 64, 32, 8>,
               FusedShape<Pass, Dim, 16, 32, 4>>>;

// With fewer than 16 heads to a key head, rows of a tile stay empty. That costs little, because
// such attention does at most 16 FLOPs for each gathered byte, and so waits for memory.
template <FusedPass Pass>
using GroupedShapes = std::tuple<FusedShape<Pass, 64, 16, 64, 4>, FusedShape<Pass, 128, 16, 32, 4>,
                                 FusedShape<Pass, 256, 16, 32, 4>>;

template <FusedPass Pass>
using AttentionShapes = decltype(std::tuple_cat(LatentShapes<Pass, 576>(),
                                                LatentShapes<Pass, 512>(), GroupedShapes<Pass>()));

inline bool starts_alike(const View& a, const View& b) {
  return a.data == b.data && a.leading[0] == b.leading[0] && a.leading[1] == b.leading[1] &&
         a.leading[2] == b.leading[2];
}

template <class S>
bool fits(const AttentionParams& p, const DeviceLimits& limits) {
  const bool values_fit = p.value_dim == S::kValueDim && has_aligned_rows(p.v) &&
                          (!S::kIsLatent || starts_alike(p.k, p.v));
  return p.dim == S::kDim && (values_fit || S::kPass == FusedPass::kLogits) &&
         S::kSharedBytes <= limits.shared_bytes && (S::kHeads == 16 || 2 * p.group() > S::kHeads) &&
         p.batch * p.queries * S::blocks_for_a_query(p) <= INT32_MAX;
}

// Calls body(element, shape) for the first shape that fits. False if none does.
template <class... Shapes, class Body>
bool with_fused_shape(std::tuple<Shapes...>, const AttentionParams& p, const DeviceLimits& limits,
                      Body body) {
  const bool has_work = p.batch * p.queries * p.heads > 0 && p.keys > 0 && p.slots > 0;
  const bool is_small = p.keys <= INT32_MAX && p.slots <= 1 << 30;
  if (!has_work || !is_small || p.page_table || size_of(p.q.dtype) != 2) return false;
  if (!has_aligned_rows(p.q) || !has_aligned_rows(p.k)) return false;
  const auto run = [&](auto shape) {
    p.q.dtype == Dtype::kFloat16 ? body(Half{}, shape) : body(BFloat16{}, shape);
    return true;
  };
  return ((fits<Shapes>(p, limits) && run(Shapes{})) || ...);
}

// Each is false, and has done nothing, where no fused kernel fits.
bool fused_forward(const AttentionParams& p);
bool fused_backward(const AttentionParams& p);
// q·k as [row][head][slot], `stride` apart, for some queries that are numbered through the batch.
// An empty slot's may stay unwritten.
bool fused_logits(const AttentionParams& p, Span rows, float* logits, int64_t stride);

}  // namespace fulmen::cuda
