// The compiler's vector types, and the few operations that its operators do not cover.
#pragma once

#include "csrc/cpu/prelude.h"

#define FULMEN_INLINE inline __attribute__((always_inline))
#define FULMEN_UNROLL _Pragma("GCC unroll 32")

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
constexpr int kLanes = FULMEN_VECTOR_BYTES / sizeof(T);

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T, int Lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorType<T, Lanes>::type;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;

// The signed integer as wide as T: the lane of a comparison's result.
template <class T>
using Integer = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class T, int Lanes = kLanes<T>>
FULMEN_INLINE Vec<T, Lanes> load(const T* from) {
  Vec<T, Lanes> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FULMEN_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T>
FULMEN_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // adding 0 would turn -0 into +0, and so cost an instruction
}

template <class T>
FULMEN_INLINE Vec<Integer<T>> lane_numbers() {
  Vec<Integer<T>> numbers{};
  FULMEN_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers;
}

// Both return b where either is NaN, as the x86 instructions do.
template <class V>
FULMEN_INLINE V max(V a, V b) {
#if FULMEN_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm512_max_ps(a, b);
#elif FULMEN_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
FULMEN_INLINE V min(V a, V b) {
#if FULMEN_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm512_min_ps(a, b);
#elif FULMEN_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
FULMEN_INLINE V finite_or_zero(V v) {
  return v - v == 0 ? v : V{};
}

// Bit i is set where lane i is above `floor` or NaN.
template <class V>
FULMEN_INLINE uint64_t bits_above(V v, Lane<V> floor) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<Lane<V>, float>;
#if FULMEN_VECTOR_BYTES == 64
  if constexpr (kFloat) return _mm512_cmp_ps_mask(v, splat(floor), _CMP_NLE_UQ);
#elif FULMEN_VECTOR_BYTES == 32
  if constexpr (kFloat) return _mm256_movemask_ps(_mm256_cmp_ps(v, splat(floor), _CMP_NLE_UQ));
#endif
  const auto weights = ~(v <= floor) & (1 << lane_numbers<Lane<V>>());
  uint64_t bits = 0;
  FULMEN_UNROLL
  for (int i = 0; i < kLanes<Lane<V>>; ++i) bits |= weights[i];
  return bits;
}

// Lane i of v where bit i is set, else 0.
template <class V>
FULMEN_INLINE V keep_where(uint64_t bits, V v) {
  using T = Lane<V>;
#if FULMEN_VECTOR_BYTES == 64
  if constexpr (sizeof(T) == 2) return V(_mm512_maskz_mov_epi16(bits, __m512i(v)));
  if constexpr (sizeof(T) == 4) return V(_mm512_maskz_mov_epi32(bits, __m512i(v)));
  if constexpr (sizeof(T) == 8) return V(_mm512_maskz_mov_epi64(bits, __m512i(v)));
#else
  const auto lane_bits = splat<Integer<T>>(1) << lane_numbers<T>();
  return (lane_bits & static_cast<Integer<T>>(bits)) == lane_bits ? v : V{};
#endif
}

// The bits of the v-th vector of `Lanes` within a word, in its low bits. AVX-512 loads a mask
// straight from memory much faster than it shifts one out of an integer register.
template <int Lanes>
FULMEN_INLINE uint64_t bits_of_vector(const uint64_t* word, int v) {
  if constexpr (FULMEN_VECTOR_BYTES == 64 && Lanes >= 16) {
    std::conditional_t<Lanes == 16, uint16_t, uint32_t> bits;
    std::memcpy(&bits, reinterpret_cast<const char*>(word) + v * sizeof bits, sizeof bits);
    return bits;
  }
  return *word >> v * Lanes;
}

// Lane i is lane Pick::lane(i, count) of a and b, counted through both.
template <class Pick, class V, int... I>
FULMEN_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int kCount = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I, kCount)...);
#else
  return __builtin_shuffle(a, b, Vec<Integer<Lane<V>>>{Pick::lane(I, kCount)...});
#endif
}

template <class Pick, class V>
FULMEN_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes<Lane<V>>>{});
}

template <int First>
struct Interleaved {
  static constexpr int lane(int i, int count) { return First + i / 2 + i % 2 * count; }
};

// Lanes First, First + 1, ... of a and of b, alternating.
template <int First, class V>
FULMEN_INLINE V interleave(V a, V b) {
  return shuffle<Interleaved<First>>(a, b);
}

template <int First>
struct EveryOther {
  static constexpr int lane(int i, int) { return First + 2 * i; }
};

// Within each four lanes, every other one of a and then of b. It is one instruction.
template <int First>
struct EveryOtherOfFour {
  static constexpr int lane(int i, int count) {
    return i / 4 * 4 + First + i % 2 * 2 + i % 4 / 2 * count;
  }
};

// Every other group of so many lanes, of a and then of b. It too is one instruction.
template <int First, int Group>
struct EveryOtherGroup {
  static constexpr int lane(int i, int) { return (i / Group * 2 + First) * Group + i % Group; }
};

// GCC would otherwise load the vector again for each use.
template <class V>
FULMEN_INLINE V in_register(V v) {
#if FULMEN_VECTOR_BYTES > 16
  asm("" : "+v"(v));
#endif
  return v;
}

// Never fused with a later addition, so that both passes round a logit alike.
template <class V, class T>
FULMEN_INLINE V rounded_product(V a, T b) {
  V product = in_register(a * b);
#ifdef __aarch64__
  asm("" : "+w"(product));
#endif
  return product;
}

// Lane i of the result is from[lanes[i]]. The lanes ascend, and span at most half a vector.
class NearbyLanes {
 public:
  NearbyLanes() = default;

  // AVX2 permutes within halves much faster than across them.
  FULMEN_INLINE explicit NearbyLanes(Vec<int32_t> lanes)
      : first_(FULMEN_VECTOR_BYTES == 32 ? std::min(lanes[0], 4) : 0), lanes_(lanes - first_) {}

  FULMEN_INLINE Vec<float> of(const float* from) const {
#if FULMEN_VECTOR_BYTES == 64
    return _mm512_permutexvar_ps(__m512i(lanes_), load(from));
#elif FULMEN_VECTOR_BYTES == 32
    const __m256i half = _mm256_broadcastsi128_si256(__m128i(load<float, 4>(from + first_)));
    return Vec<float>(_mm256_shuffle_epi8(half, __m256i(lanes_ * 0x04040404 + 0x03020100)));
#else
    return Vec<float>{from[lanes_[0]], from[lanes_[1]], from[lanes_[2]], from[lanes_[3]]};
#endif
  }

 private:
  int32_t first_;
  Vec<int32_t> lanes_;
};

template <int Distance>
struct Exchanged {
  static constexpr int lane(int i, int) { return i ^ Distance; }
};

// Combines all lanes as a balanced tree.
template <class V, class Combine, int Distance = kLanes<Lane<V>> / 2>
FULMEN_INLINE Lane<V> reduce(V v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return reduce<V, Combine, Distance / 2>(combine(v, shuffle<Exchanged<Distance>>(v, v)),
                                            combine);
  }
}

// The lambdas capture, because GCC compiles a function-pointer conversion for the default target.
template <class V>
FULMEN_INLINE Lane<V> sum_lanes(V v) {
  return reduce(v, [&](V a, V b) { return a + b; });
}

// Summing the lanes of many vectors has two parts. The first stays within each four lanes: the
// result's lanes i, i + 4, ... add up to the sum of v[i]'s.
FULMEN_INLINE Vec<float> sum_within_fours(const Vec<float> (&v)[4]) {
  const auto add_pairs = [&](Vec<float> a, Vec<float> b) {
    return shuffle<EveryOtherOfFour<0>>(a, b) + shuffle<EveryOtherOfFour<1>>(a, b);
  };
  return add_pairs(add_pairs(v[0], v[1]), add_pairs(v[2], v[3]));
}

// The second part, of as many such results as a vector has fours. Each gives a four of sums.
template <int Count = kLanes<float> / 4>
FULMEN_INLINE Vec<float> sum_across_fours(const Vec<float>* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    const Vec<float> a = sum_across_fours<Count / 2>(v),
                     b = sum_across_fours<Count / 2>(v + Count / 2);
    return shuffle<EveryOtherGroup<0, 4>>(a, b) + shuffle<EveryOtherGroup<1, 4>>(a, b);
  }
}

// to(r)[i] = the sum of v[r][i]'s lanes. The rows share the last additions.
template <int Rows, class To>
FULMEN_INLINE void store_four_sums(const Vec<float> (&v)[Rows][4], To to) {
  constexpr int kFours = kLanes<float> / 4;
  FULMEN_UNROLL
  for (int first = 0; first < Rows; first += kFours) {
    Vec<float> sums[kFours];
    FULMEN_UNROLL
    for (int r = 0; r < kFours; ++r) sums[r] = sum_within_fours(v[std::min(first + r, Rows - 1)]);
    const Vec<float> all = sum_across_fours(sums);
    FULMEN_UNROLL
    for (int r = 0; r < kFours; ++r) {
      if (first + r < Rows) {
        store(to(first + r),
              Vec<float, 4>{all[4 * r], all[4 * r + 1], all[4 * r + 2], all[4 * r + 3]});
      }
    }
  }
}

template <int Rows, class To>
FULMEN_INLINE void store_four_sums(const Vec<double> (&v)[Rows][4], To to) {
  FULMEN_UNROLL
  for (int i = 0; i < Rows * 4; ++i) to(i / 4)[i % 4] = sum_lanes(v[i / 4][i % 4]);
}

template <class V>
FULMEN_INLINE Lane<V> max_lanes(V v) {
  return reduce(v, [&](V a, V b) { return max(a, b); });
}

}  // namespace fulmen::cpu::FULMEN_ISA
