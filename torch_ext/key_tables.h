// The tables that say which keys a query sees.
#pragma once

#include "csrc/key_tables.h"
#include "torch_ext/mask_arguments.h"

namespace fulmen {

// int32 [B,Sq,2] on the device of `like`, for parameters that are already checked.
Tensor new_key_ranges(const Tensor& like, const SymInt& batch, const SymInt& queries,
                      KeyRangeParams params);

// Each slot's key as int32 [B,Sq,slots], or -1. Not for pages.
Tensor listed_keys(const MaskArguments& mask, const SymInt& keys);

// The keys of TailKeyParams, and their log weight [B,1,Sq]. With no `key_range` it is causal.
std::tuple<Tensor, Tensor> tail_keys(const Tensor& selected, const OptionalTensor& key_range,
                                     int64_t block_size, const OptionalTensor& block_start,
                                     SymInt keys, int64_t size, int64_t seed);

}  // namespace fulmen
