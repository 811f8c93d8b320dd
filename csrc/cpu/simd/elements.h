// Vectors to and from memory: of 16-bit floats, and of an array's last few elements.
#pragma once

#include "csrc/cpu/simd/vec.h"

namespace fulmen::cpu::FULMEN_ISA {

using c10::BFloat16;
using c10::Half;
using HalfWidthVec = Vec<uint16_t, kLanes<float>>;

// The nearest bf16 (ties to even) in each lane's upper half; the lower half is left undefined.
FULMEN_INLINE Vec<uint32_t> round_to_bf16(Vec<float> v) {
  const auto bits = Vec<uint32_t>(v);
  return v == v ? bits + 0x7fff + (bits >> 16 & 1) : splat<uint32_t>(0x7fc00000);
}

FULMEN_INLINE Vec<float> load_as_float(const float* from) { return load(from); }

FULMEN_INLINE Vec<float> load_as_float(const BFloat16* from) {
  const HalfWidthVec bits = load<uint16_t, kLanes<float>>(reinterpret_cast<const uint16_t*>(from));
#if FULMEN_VECTOR_BYTES == 64
  return Vec<float>(Vec<uint32_t>(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif FULMEN_VECTOR_BYTES == 32
  return Vec<float>(Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
  return Vec<float>(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
#endif
}

FULMEN_INLINE Vec<float> load_as_float(const Half* from) {
#if FULMEN_VECTOR_BYTES == 64
  return _mm512_cvtph_ps(__m256i(load<uint16_t, 16>(reinterpret_cast<const uint16_t*>(from))));
#elif FULMEN_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(__m128i(load<uint16_t, 8>(reinterpret_cast<const uint16_t*>(from))));
#else
  Half values[4];
  std::memcpy(static_cast<void*>(values), from, sizeof values);
  return Vec<float>{values[0], values[1], values[2], values[3]};
#endif
}

#ifdef FULMEN_HAS_BF16_DOT
// Lane i holds low[i] and high[i].
FULMEN_INLINE Vec<uint32_t> load_pairs(const BFloat16* low, const BFloat16* high) {
  const auto order = Vec<uint32_t>(lane_numbers<float>()) * 0x10001 + (32 << 16);
  const auto half = [&](const BFloat16* from) {
    return _mm512_castsi256_si512(
        __m256i(load<uint16_t, 16>(reinterpret_cast<const uint16_t*>(from))));
  };
  return Vec<uint32_t>(_mm512_permutex2var_epi16(half(low), __m512i(order), half(high)));
}
#endif

FULMEN_INLINE void store_float_as(float* to, Vec<float> v) { store(to, v); }

FULMEN_INLINE void store_float_as(BFloat16* to, Vec<float> v) {
  store(to, __builtin_convertvector(round_to_bf16(v) >> 16, HalfWidthVec));
}

FULMEN_INLINE void store_float_as(Half* to, Vec<float> v) {
#if FULMEN_VECTOR_BYTES == 64
  store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif FULMEN_VECTOR_BYTES == 32
  store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  store(to, HalfWidthVec{Half(v[0]).x, Half(v[1]).x, Half(v[2]).x, Half(v[3]).x});
#endif
}

// Whether vectors of T are loaded from, and stored to, arrays of E.
template <class T, class E>
constexpr bool kVectorises = std::is_same_v<T, E> || (std::is_same_v<T, float> && sizeof(E) == 2);

// Fewer elements than V has lanes. The others are 0, and their memory is not touched.
template <class V>
FULMEN_INLINE V load_part(const void* from, int count) {
  constexpr int kSize = sizeof(Lane<V>);
#if FULMEN_VECTOR_BYTES == 64
  const uint64_t mask = (uint64_t{1} << count * kSize) - 1;
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(mask, from));
#elif FULMEN_VECTOR_BYTES == 32
  const auto* words = static_cast<const int*>(from);
  if constexpr (sizeof(V) == 32) {
    return V(_mm256_maskload_epi32(words, __m256i(lane_numbers<float>() < count * kSize / 4)));
  } else if constexpr (kSize == 2) {  // there is no mask for 16 bits, so an odd one comes alone
    uint16_t last;
    std::memcpy(&last, static_cast<const char*>(from) + 2 * (count - 1), 2);
    const V pairs = V(_mm_maskload_epi32(words, __m128i(Vec<int32_t, 4>{0, 1, 2, 3} < count / 2)));
    return V{0, 1, 2, 3, 4, 5, 6, 7} == static_cast<uint16_t>(count - 1) ? last - V{} : pairs;
  }
#endif
  V v{};
  std::memcpy(&v, from, count * kSize);
  return v;
}

template <class V>
FULMEN_INLINE void store_part(void* to, V v, int count) {
  constexpr int kSize = sizeof(Lane<V>);
#if FULMEN_VECTOR_BYTES == 64
  const uint64_t mask = (uint64_t{1} << count * kSize) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, mask, __m512i(v));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, mask, __m256i(v));
#endif
  // In halves and quarters, as AMD's CPUs take forty operations for AVX2's masked store.
  constexpr int kHalf = sizeof(V) / kSize / 2;
  Vec<Lane<V>, kHalf> halves[2];
  std::memcpy(halves, &v, sizeof v);
  if (count & kHalf) {
    store(to, halves[0]);
    to = static_cast<Lane<V>*>(to) + kHalf, halves[0] = halves[1];
  }
  if constexpr (kHalf > 1) store_part(to, halves[0], count % kHalf);
}

}  // namespace fulmen::cpu::FULMEN_ISA
