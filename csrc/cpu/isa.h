// Compiles every kernel for one instruction set. The including file defines:
//   FULMEN_ISA           the namespace, and the name that users see
//   FULMEN_VECTOR_BYTES  16 (any CPU), 32 (AVX2) or 64 (AVX-512)
//   FULMEN_TARGET        the compiler's feature list, if any
//   FULMEN_HAS_BF16_DOT      if bf16 has a dot-product instruction
#pragma once

#include "csrc/cpu/prelude.h"

#define FULMEN_QUOTE(...) #__VA_ARGS__
#define FULMEN_STRING(...) FULMEN_QUOTE(__VA_ARGS__)

#if defined(FULMEN_TARGET) && defined(__clang__)
_Pragma(FULMEN_STRING(clang attribute push(__attribute__((target(FULMEN_TARGET))),
                                           apply_to = function)))
#elif defined(FULMEN_TARGET)
_Pragma(FULMEN_STRING(GCC target(FULMEN_TARGET)))
#endif

#include "csrc/cpu/attention/driver.h"
#include "csrc/cpu/indexer/jobs.h"
#include "csrc/cpu/key_tables.h"
#include "csrc/cpu/matmul/driver.h"
#include "csrc/cpu/merge.h"
#include "csrc/cpu/projection.h"
#include "csrc/cpu/quantize.h"
#include "csrc/cpu/repeat.h"
#include "csrc/cpu/scale.h"

#if defined(FULMEN_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

    // clang-format off
const fulmen::Kernels fulmen::cpu::FULMEN_ISA::kKernels = {
    FULMEN_STRING(FULMEN_ISA), indexer, scale, attention, product, repeat, repeat_backward,
    quantize, merge, finish_projection, key_ranges, block_keys, tail_keys};
// clang-format on
