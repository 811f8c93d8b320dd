// Everything that the per-instruction-set sources use from outside their own namespace.
//
// It is included before the compiler's target is raised. An inline function that was first seen
// after that would be compiled for AVX-512, and the linker could pick that copy for every caller.
#pragma once

#if FULMEN_VECTOR_BYTES > 16
// GCC 12 warns about the values that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <thread>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "csrc/cpu/indexer/plan.h"
#include "csrc/cpu/kernels.h"
#include "csrc/cpu/runtime.h"
