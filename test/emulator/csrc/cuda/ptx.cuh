// The host twin of csrc/cuda/ptx.cuh. With this folder first on the include path, the host compiler
// builds the very same kernels and launchers.
#pragma once

#include <algorithm>
#include <string>

#include "csrc/cuda/runtime.h"
#include "csrc/cuda/storage.h"
#include "test/emulator/machine.h"
#include "test/emulator/warp_ops.h"

#define FULMEN_DEVICE inline
#define FULMEN_KERNEL(threads) void
#define FULMEN_UNROLL
#define FULMEN_NO_UNROLL

namespace fulmen::cuda {

using emulator::block_count;
using emulator::block_index;
using emulator::commit_copies;
using emulator::copy_async;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::thread_index;

template <class T>
T shuffle_xor(T value, int lane_mask) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  T result;
  emulator::shuffle_xor(&result, &value, sizeof value, lane_mask);
  return result;
}

inline void sync_warp() { shuffle_xor(0, 0); }

inline int count_bits(uint32_t x) { return __builtin_popcount(x); }

inline void atomic_max(int* address, int value) { *address = std::max(*address, value); }
inline void atomic_or(uint32_t* address, uint32_t bits) { *address |= bits; }

template <class T>
void atomic_add(T* address, T value) {
  emulator::atomic_add(address, &value, 1);
}

inline bool has_vector_atomics() { return emulator::card.has_vector_atomics; }

inline void atomic_add4(float* address, float a, float b, float c, float d) {
  const float values[] = {a, b, c, d};
  emulator::atomic_add(address, values, 4);
}

inline DeviceLimits device_limits() {
  return {emulator::card.shared_bytes, emulator::card.multiprocessors};
}

inline float widen(Half x) { return emulator::widen(x.bits, Dtype::kFloat16); }
inline float widen(BFloat16 x) { return emulator::widen(x.bits, Dtype::kBFloat16); }
inline Half to_half(float x) { return {emulator::narrow(x, Dtype::kFloat16)}; }
inline BFloat16 to_bfloat16(float x) { return {emulator::narrow(x, Dtype::kBFloat16)}; }

template <class E>
uint32_t to_pair(float first, float second) {
  return emulator::narrow(first, kDtype<E>) | uint32_t{emulator::narrow(second, kDtype<E>)} << 16;
}

inline uint32_t spread_top_bits(uint32_t low, uint32_t high, int byte) {
  return (low >> (8 * byte + 7) & 1) * 0xffff | (high >> (8 * byte + 7) & 1) * 0xffff0000;
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

inline float fast_exp2(float x) {
  const float result = exp2f(x);
  return result < 0x1p-126f ? 0 : result;
}

template <class T>
T rounded_product(T a, T b) {
  return a * b;
}

inline void copy_async_if(bool is_read, void* to, const void* from) {
  copy_async(to, from, is_read ? 16 : 0);
}

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  emulator::load_matrices(to, row, Transposed);
}

template <class E>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[2] = {b0, b1};
  emulator::mma(c, a, b, kDtype<E>);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "the limit on a kernel's parameters");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  if (blocks == 0) return;
  const auto call = [&] { kernel(arguments...); };
  emulator::run_grid(reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes,
                     std::cref(call));
}

}  // namespace fulmen::cuda
