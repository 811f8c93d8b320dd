// Tensors between guard bytes, and the back ends to run on them.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "csrc/kernels.h"

namespace fulmen::test {

// Contiguous, and NaN (or -1) until written.
class Array {
 public:
  Array(Dtype dtype, std::vector<int64_t> sizes);

  // Seeded multiples of `step` in [low, high] · step, which every dtype holds exactly.
  Array& randomise(int low, int high, double step);
  void set(int64_t i, double value);
  double get(int64_t i) const;

  int64_t size() const;
  char* data() const { return static_cast<char*>(memory_.get()); }
  View view() const;
  Strided strided() const;  // refers to this object

 private:
  Dtype dtype_;
  std::vector<int64_t> sizes_, strides_;
  std::shared_ptr<void> memory_;
};

// Fails on an element that is still NaN, or further than a few roundings of the largest one, or
// wrong at the size of its own row.
void expect_close(const char* name, const Array& actual, const Array& exact, Dtype precision);

// Every CPU table that this machine runs, and the emulated CUDA one; each in every dtype.
class KernelTest : public testing::TestWithParam<std::tuple<const Kernels*, Dtype>> {
 protected:
  const Kernels& kernels() const { return *std::get<0>(GetParam()); }
  Dtype dtype() const { return std::get<1>(GetParam()); }
};

std::vector<KernelTest::ParamType> every_backend_and_dtype();
std::string name_of(const testing::TestParamInfo<KernelTest::ParamType>& info);

#define FULMEN_KERNEL_SUITE(Suite) \
  using Suite = KernelTest;        \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(every_backend_and_dtype()), name_of)

}  // namespace fulmen::test
