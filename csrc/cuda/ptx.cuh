// Everything that the kernels take from the GPU, as thin wrappers. Nothing else under csrc/cuda
// names a CUDA built-in, so test/emulator replaces this one header and runs the rest unchanged.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <string>

#include "csrc/cuda/runtime.h"
#include "csrc/cuda/storage.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "fulmen needs sm_80 or newer"
#endif

#define FULMEN_DEVICE __device__ __forceinline__
// Without the 1, ptxas spills a few registers to fit one more block.
#define FULMEN_KERNEL(threads) __global__ __launch_bounds__(threads, 1) void
#define FULMEN_UNROLL _Pragma("unroll")
#define FULMEN_NO_UNROLL _Pragma("unroll 1")

namespace fulmen::cuda {

FULMEN_DEVICE int thread_index() { return threadIdx.x; }
FULMEN_DEVICE int block_index() { return blockIdx.x; }
FULMEN_DEVICE int block_count() { return gridDim.x; }

FULMEN_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

FULMEN_DEVICE void sync_block() { __syncthreads(); }
FULMEN_DEVICE void sync_warp() { __syncwarp(); }

// The whole warp takes part.
template <class T>
FULMEN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(0xffffffff, value, lane_mask);
}

FULMEN_DEVICE int count_bits(uint32_t x) { return __popc(x); }

FULMEN_DEVICE void atomic_max(int* address, int value) { atomicMax(address, value); }
FULMEN_DEVICE void atomic_or(uint32_t* address, uint32_t bits) { atomicOr(address, bits); }

// A float's rounding depends on the order in which threads arrive, so it differs from run to run.
template <class T>
FULMEN_DEVICE void atomic_add(T* address, T value) {
  atomicAdd(address, value);
}

FULMEN_DEVICE constexpr bool has_vector_atomics() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  return true;
#else
  return false;
#endif
}

// On 16 aligned bytes of global memory. Only where has_vector_atomics().
FULMEN_DEVICE void atomic_add4(float* address, float a, float b, float c, float d) {
  if constexpr (has_vector_atomics()) {
    asm volatile(
        "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
        "f"(a), "f"(b), "f"(c), "f"(d)
        : "memory");
  }
}

FULMEN_DEVICE float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
FULMEN_DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
FULMEN_DEVICE Half to_half(float x) { return {__half_as_ushort(__float2half_rn(x))}; }
FULMEN_DEVICE BFloat16 to_bfloat16(float x) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}

// Rounds both, and puts the first in the low half.
template <class E>
FULMEN_DEVICE uint32_t to_pair(float first, float second) {
  uint32_t pair;
  if constexpr (kDtype<E> == Dtype::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// Each bit of the low half is the top bit of that byte of `low`, and so for the high half.
FULMEN_DEVICE uint32_t spread_top_bits(uint32_t low, uint32_t high, int byte) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return result;
}

FULMEN_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Good to 2 ulp. A subnormal result is 0, which makes it one instruction.
FULMEN_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Never fused with a later addition, so that both passes round a logit alike.
FULMEN_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
FULMEN_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

FULMEN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to fill 16 aligned bytes of shared memory: `bytes` from global memory, then zeros.
FULMEN_DEVICE void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

// All 16 bytes, or else zeros without reading. It is one instruction, where a count takes several.
FULMEN_DEVICE void copy_async_if(bool is_read, void* to, const void* from) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.u32 ignored, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(uint32_t{is_read})
      : "memory");
}

FULMEN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the `Pending` latest groups of this thread's copies are unfinished.
template <int Pending>
FULMEN_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ldmatrix: four 8×8 matrices of 16-bit elements. Lane 8i + r gives the address of matrix i's row
// r.
template <bool Transposed>
FULMEN_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// mma.sync: c[16×8] += a[16×16] @ b[16×8], summed in fp32.
template <class E>
FULMEN_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kDtype<E> == Dtype::kFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("fulmen: CUDA error: ") + cudaGetErrorString(status));
}

// Of the current device. Asking neither synchronises nor breaks a graph's capture.
inline DeviceLimits device_limits() {
  int device = 0;
  DeviceLimits limits{};
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device));
  check(cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return limits;
}

// On the current stream. No blocks is no launch.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  if (shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  const auto stream = static_cast<cudaStream_t>(current_stream());
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace fulmen::cuda
