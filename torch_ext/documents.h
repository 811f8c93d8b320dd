// Where packed documents begin and end.
#pragma once

#include "torch_ext/checks.h"

namespace fulmen {

// Checks the shape and type of a cu_seqlens argument.
void check_cu_seqlens(const Checker& check, const char* name, const Tensor& cu_seqlens);

// Offsets that never decrease and lie in [0, total]. On the CPU, where looking is free,
// values that need mending are an error instead.
Tensor document_offsets(const Checker& check, const char* name, const Tensor& cu_seqlens,
                        int64_t total);

}  // namespace fulmen
