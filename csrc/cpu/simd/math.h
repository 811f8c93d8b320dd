// exp and log of a vector. Both are good to about one ulp.
#pragma once

#include "csrc/cpu/simd/vec.h"

namespace fulmen::cpu::FULMEN_ISA {

// ln 2 in two parts; the first is short, so that its product with an exponent is exact.
constexpr float kLn2High = 0.693145751953125f;
constexpr float kLn2Low = 1.42860682e-6f;

// Results below the normal range are 0: subnormals are slow on many CPUs.
FULMEN_INLINE Vec<float> exp(Vec<float> argument) {
  constexpr float kLowest = -87.3f;
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits of a sum
  const Vec<float> x = min(splat(89.0f), argument);
  const Vec<float> rounded = x * 1.44269504f + kRounder;
  const Vec<float> n = rounded - kRounder;
  const Vec<float> r = (x - n * kLn2High) - n * kLn2Low;
  // A minimax fit of exp(r) on |r| <= ln 2 / 2.
  Vec<float> series = r * 1.38146131e-3f + 8.36870996e-3f;
  series = series * r + 4.16683874e-2f;
  series = series * r + 0.166665207f;
  series = series * r + 0.499999935f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
#if FULMEN_VECTOR_BYTES == 64
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLowest), _CMP_NLT_UQ), series, n);
#else
  const auto power = Vec<float>(Vec<uint32_t>(rounded) << 23);
  return x < kLowest ? Vec<float>{} : series * power;
#endif
}

// Made for the term p · log p: NaN below 0, and merely finite at 0 and for subnormals.
FULMEN_INLINE Vec<float> log(Vec<float> x) {
  // x = m · 2^e with m in [√½, √2), and log m = 2 atanh((m - 1) / (m + 1)).
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const auto e = Vec<int32_t>(Vec<uint32_t>(x) - kSqrtHalf) >> 23;
  const auto m = Vec<float>(Vec<uint32_t>(x) - (Vec<uint32_t>(e) << 23));
  const Vec<float> s = (m - 1.0f) / (m + 1.0f);
  const Vec<float> s2 = s * s;
  const Vec<float> tail = s2 * (2.0f / 3 + s2 * (2.0f / 5 + s2 * (2.0f / 7 + s2 * (2.0f / 9))));
  const auto exponent = __builtin_convertvector(e, Vec<float>);
  const Vec<float> result = exponent * kLn2High + (2.0f * s + (s * tail + exponent * kLn2Low));
  return x >= 0 ? result : splat(std::numeric_limits<float>::quiet_NaN());
}

// The same two in fp64, with longer series.
constexpr double kWideLn2High = 0x1.62e42fefa3800p-1, kWideLn2Low = 0x1.ef35793c76730p-45;

FULMEN_INLINE Vec<double> exp(Vec<double> argument) {
  constexpr double kLowest = -708, kRounder = 0x1.8p52 + 1023;
  const Vec<double> x = min(splat(710.0), argument);
  const Vec<double> rounded = x * 1.4426950408889634 + kRounder, n = rounded - kRounder;
  const Vec<double> r = (x - n * kWideLn2High) - n * kWideLn2Low;
  double factorial = 6227020800;  // of 13
  Vec<double> series = splat(1 / factorial);
  FULMEN_UNROLL
  for (int i = 13; i > 0; --i) series = series * r + 1 / (factorial /= i);
  return x < kLowest ? Vec<double>{} : series * Vec<double>(Vec<uint64_t>(rounded) << 52);
}

FULMEN_INLINE Vec<double> log(Vec<double> x) {
  constexpr uint64_t kSqrtHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000;
  const Vec<uint64_t> biased = (Vec<uint64_t>(x) + (kOne - kSqrtHalf)) >> 52;
  const auto m = Vec<double>(Vec<uint64_t>(x) + kOne - (biased << 52));
  const Vec<double> s = (m - 1.0) / (m + 1.0), s2 = s * s;
  Vec<double> tail{};
  FULMEN_UNROLL
  for (int i = 21; i > 1; i -= 2) tail = (tail + 2.0 / i) * s2;
  const auto exponent = Vec<double>(biased | Vec<uint64_t>(splat(0x1p52))) - (0x1p52 + 1023);
  const Vec<double> result =
      exponent * kWideLn2High + (2.0 * s + (s * tail + exponent * kWideLn2Low));
  return x >= 0 ? result : splat(std::numeric_limits<double>::quiet_NaN());
}

}  // namespace fulmen::cpu::FULMEN_ISA
