// The matrix products between guards, and the choice of cuBLAS's arguments.
#include "csrc/cuda/kernels.h"
#include "test/emulator/runtime.h"
#include "test/kernels/harness.h"

namespace fulmen::test {
namespace {

struct Shape {
  int64_t m, n, k;
  int64_t a_batch = 1, b_batch = 1, out_batch = 1;
};

// [batch][rows][columns], stored by rows or by columns.
struct Operand {
  Operand(Dtype dtype, int64_t batch, int64_t rows, int64_t columns, bool by_columns)
      : array(dtype, {batch, rows, columns}),
        strided(array.randomise(-2, 2, 1).strided()),
        transposed_strides{rows * columns, 1, rows} {
    if (by_columns) strided.strides = transposed_strides;
  }

  double at(int64_t entry, int64_t row, int64_t column) const {
    const auto& step = strided.strides;
    return array.get(entry % strided.sizes[0] * step[0] + row * step[1] + column * step[2]);
  }

  Array array;
  Strided strided;
  int64_t transposed_strides[3];
};

// Bit 0 of `layout` stores a by columns, and bit 1 b. Of a large result it checks a sample.
void check(const Kernels& kernels, Dtype dtype, const Shape& s, int layout) {
  SCOPED_TRACE(testing::Message() << s.m << "x" << s.n << "x" << s.k << ", layout " << layout);
  const Operand a(dtype, s.a_batch, s.m, s.k, layout & 1),
      b(dtype, s.b_batch, s.k, s.n, layout & 2);
  const Operand bias(dtype, 1, 1, s.n, false);
  Array out(dtype, {s.out_batch, s.m, s.n}), rounded(dtype, {1});
  kernels.product(plan_product(a.strided, b.strided, bias.strided, out.strided(), 0.5, 2));

  const int64_t sums = s.out_batch == 1 ? std::max(s.a_batch, s.b_batch) : 1;
  const int64_t step = out.size() * s.k * sums / 2'000'000 | 1;
  for (int64_t at = out.size() - 1; at >= 0; --at) {
    ASSERT_FALSE(std::isnan(out.get(at))) << at;
    if ((out.size() - 1 - at) % step != 0) continue;
    const int64_t entry = at / s.n / s.m, i = at / s.n % s.m, j = at % s.n;
    double sum = 0;
    for (int64_t e = entry; e < entry + sums; ++e) {
      for (int64_t d = 0; d < s.k; ++d) sum += a.at(e, i, d) * b.at(e, d, j);
    }
    rounded.set(0, 0.5 * sum + 2 * bias.at(0, 0, j));
    ASSERT_EQ(out.get(at), rounded.get(0)) << at;
  }
}

FULMEN_KERNEL_SUITE(Products);

TEST_P(Products, RaggedAndTiny) {
  const Shape shapes[] = {
      {1, 1, 1},           {3, 2, 0},   {5, 5, 1031}, {7, 3, 2048, 2, 2, 2}, {1, 70, 33},
      {70, 1, 33},         {531, 5, 5}, {5, 531, 5},  {65, 67, 130},         {9, 11, 24, 3, 1, 3},
      {9, 11, 24, 1, 3, 3}};
  for (const Shape& shape : shapes) {
    for (int layout = 0; layout < 4; ++layout) check(kernels(), dtype(), shape, layout);
  }
}

TEST_P(Products, AFewRowsAgainstAMatrix) {
  const Shape shapes[] = {{2, 2077, 75}, {3, 131, 4107}, {4, 17, 32, 2, 2, 1}, {139, 4, 77}};
  for (const Shape& shape : shapes) {
    for (int layout = 0; layout < 4; ++layout) check(kernels(), dtype(), shape, layout);
  }
}

TEST_P(Products, BatchesOfSmallOrThinMatrices) {
  const Shape shapes[] = {{5, 3, 7, 65, 65, 65},
                          {65, 3, 67, 1, 17, 17},
                          {3, 65, 67, 17, 1, 17},
                          {65, 67, 3, 17, 17, 1}};
  for (const Shape& shape : shapes) {
    for (int layout = 0; layout < 4; ++layout) check(kernels(), dtype(), shape, layout);
  }
}

TEST_P(Products, SlicedAndSummed) {
  const Shape shapes[] = {
      {5, 5, 70'001}, {9, 17, 16'392}, {65, 72, 72, 17, 17, 1}, {2, 3, 1030, 5, 5, 1}};
  for (const Shape& shape : shapes) {
    for (int layout = 0; layout < 4; ++layout) check(kernels(), dtype(), shape, layout);
  }
}

// The emulated cuBLAS is a plain loop by the documented column-major rules, and refuses what the
// documented checks refuse. So a right result means right arguments.
std::vector<cuda::GemmCall> gemm_calls(const Shape& shape, int layout,
                                       Dtype dtype = Dtype::kBFloat16) {
  emulator::gemm_calls().clear();
  check(cuda::kKernels, dtype, shape, layout);
  return emulator::gemm_calls();
}

TEST(Cublas, TakesEveryLayoutOfSmallSidesInOneCall) {
  for (int sides = 0; sides < 27; ++sides) {
    const Shape shape{sides % 3 + 1, sides / 3 % 3 + 1, sides / 9 + 1, 2, 2, 2};
    for (int layout = 0; layout < 4; ++layout) EXPECT_EQ(gemm_calls(shape, layout).size(), 1u);
  }
}

TEST(Cublas, ABatchOfOneIsAStrideOfZero) {
  // The result is row-major, so cuBLAS's a is our b.
  const auto shared_left = gemm_calls({20, 30, 40, 1, 5, 5}, 0),
             shared_right = gemm_calls({20, 30, 40, 5, 1, 5}, 1);
  ASSERT_EQ(shared_left.size() + shared_right.size(), 2u);
  EXPECT_EQ(shared_left[0].batch, 5);
  EXPECT_EQ(shared_left[0].b.batch_stride, 0);
  EXPECT_EQ(shared_right[0].a.batch_stride, 0);
}

TEST(Cublas, ABatchFoldsIntoRowsOrIntoTheDepth) {
  EXPECT_EQ(gemm_calls({20, 30, 40, 5, 1, 5}, 0).at(0).n, 100);
  EXPECT_EQ(gemm_calls({20, 30, 40, 5, 5, 1}, 1).at(0).k, 200);
}

TEST(Cublas, NeverSumsMoreThanItsLongestDepth) {
  EXPECT_EQ(gemm_calls({9, 9, kLongestBlasDepth}, 0).size(), 1u);
  EXPECT_EQ(gemm_calls({9, 9, kLongestBlasDepth + 1}, 0).size(), 0u);
}

TEST(Cublas, IsRefusedWhatItCannotAddress) {
  const MatrixView dense{nullptr, Dtype::kFloat32, 4, 1};
  const Product good{4, 4, 4, dense, dense, {}, dense};
  const auto plans = [&](auto change) {
    Product p = good;
    change(p);
    return cuda::plan_gemm(p, {1, {}}, 0).has_value();
  };
  EXPECT_TRUE(plans([](Product& p) { p.a.row_stride = INT32_MAX; }));
  EXPECT_FALSE(plans([](Product& p) { p.a.row_stride = int64_t{INT32_MAX} + 1; }));
  EXPECT_FALSE(plans([](Product& p) { p.a.row_stride = 0; }));
  EXPECT_FALSE(plans([](Product& p) { p.b.column_stride = 2; }));
  EXPECT_FALSE(plans([](Product& p) { p.b.dtype = Dtype::kFloat16; }));
  EXPECT_FALSE(plans([](Product& p) { p.alpha = 0; }));
}

}  // namespace
}  // namespace fulmen::test
