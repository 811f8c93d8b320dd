// The CUDA kernels' entry points. They enqueue their work and never wait for it.
#pragma once

#include "csrc/kernels.h"

namespace fulmen::cuda {

void indexer(const IndexerParams& params, const IndexerJob& job);
void attention(const AttentionParams& params);
void sparse_attention(const AttentionParams& params);  // attention() passes indices on to it
void scale(const ScaleParams& params);
void product(const Product& product);
void repeat(const RepeatParams& params);
void repeat_backward(const RepeatParams& params);
void quantize(const QuantizeParams& params);
void merge(const MergeParams& params);
void finish_projection(const ProjectionParams& params);
void key_ranges(const KeyRangeParams& params);
void block_keys(const BlockKeyParams& params);
void tail_keys(const TailKeyParams& params);

inline constexpr Kernels kKernels = {
    "cuda", indexer,           scale,      attention,  product,  repeat, repeat_backward, quantize,
    merge,  finish_projection, key_ranges, block_keys, tail_keys};

}  // namespace fulmen::cuda
