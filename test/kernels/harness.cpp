#include "test/kernels/harness.h"

#include <numeric>
#include <random>

#include "csrc/cpu/kernels.h"
#include "csrc/cuda/elements.cuh"
#include "csrc/cuda/kernels.h"
#include "test/emulator/guarded_memory.h"

namespace fulmen::test {

Array::Array(Dtype dtype, std::vector<int64_t> sizes)
    : dtype_(dtype),
      sizes_(std::move(sizes)),
      strides_(sizes_.size(), 1),
      memory_(emulator::allocate_guarded(size() * size_of(dtype))) {
  for (size_t d = sizes_.size(); d-- > 1;) strides_[d - 1] = strides_[d] * sizes_[d];
}

int64_t Array::size() const {
  return std::accumulate(sizes_.begin(), sizes_.end(), int64_t{1}, std::multiplies<>());
}

Array& Array::randomise(int low, int high, double step) {
  std::mt19937 random(size() + high);
  for (int64_t i = 0; i < size(); ++i)
    set(i, (low + static_cast<int>(random() % (high - low + 1))) * step);
  return *this;
}

void Array::set(int64_t i, double value) {
  const Row row{data(), dtype_, 1};
  if (dtype_ == Dtype::kInt32) {
    cuda::element<int32_t>(row, i) = static_cast<int32_t>(value);
  } else {
    cuda::write(row, i, value);
  }
}

double Array::get(int64_t i) const {
  const Row row{data(), dtype_, 1};
  return dtype_ == Dtype::kInt32 ? row.integer(i) : cuda::read<double>(row, i);
}

Strided Array::strided() const {
  return {data(), dtype_, sizes_.data(), strides_.data(), std::ssize(sizes_)};
}

View Array::view() const {
  View view{data(), dtype_, {}, 1};
  for (size_t d = 0; d + 1 < strides_.size(); ++d) view.leading[d] = strides_[d];
  return view;
}

namespace {

using Values = std::vector<double>;

Values values_of(const Array& array) {
  Values values(array.size());
  for (int64_t i = 0; i < array.size(); ++i) values[i] = array.get(i);
  return values;
}

double largest_of(const Values& values, Span span) {
  double largest = 0;
  for (int64_t i = span.begin; i < span.end; ++i) {
    largest = std::max(largest, std::abs(cuda::finite_or_zero(values[i])));
  }
  return largest;
}

// The first wrong element, or -1. A row is held to its own size too, so that a small one counts.
int64_t first_wrong(const Values& actual, const Values& exact, int64_t width, double share) {
  const int64_t size = exact.size();
  const double overall = share * largest_of(exact, {0, size});
  for (int64_t first = 0; first < size; first += width) {
    const double own = largest_of(exact, {first, first + width}) / 4 + overall / 8;
    for (int64_t i = first; i < first + width; ++i) {
      const double error = std::abs(actual[i] - exact[i]);
      if (!(actual[i] == exact[i] || error <= std::min(overall, own))) return i;
    }
  }
  return -1;
}

}  // namespace

void expect_close(const char* name, const Array& actual, const Array& exact, Dtype precision) {
  const double share = precision == Dtype::kBFloat16  ? 2e-2
                       : precision == Dtype::kFloat16 ? 3e-3
                       : precision == Dtype::kFloat32 ? 2e-5
                       : precision == Dtype::kFloat64 ? 1e-12
                                                      : 0;
  const Values a = values_of(actual), e = values_of(exact);
  const Strided shape = exact.strided();
  const int64_t width = shape.rank == 0 ? 1 : shape.sizes[shape.rank - 1],
                wrong = first_wrong(a, e, width, share);
  ASSERT_EQ(wrong, -1) << name << " is " << a[wrong] << " there, not " << e[wrong];

  // The comparison must be one that can fail.
  if (largest_of(e, {0, exact.size()}) == 0) return;
  for (const double factor : {0.0, 0.5}) {
    Values spoiled = a;
    for (double& value : spoiled) value = std::isfinite(value) ? value * factor : value;
    ASSERT_NE(first_wrong(spoiled, e, width, share), -1) << name << " passes times " << factor;
  }
}

std::vector<KernelTest::ParamType> every_backend_and_dtype() {
  std::vector<const Kernels*> tables{&cuda::kKernels, &cpu::portable::kKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) tables.push_back(&cpu::avx2::kKernels);
#ifndef NO_AVX512
  if (__builtin_cpu_supports("avx512bw")) tables.push_back(&cpu::avx512::kKernels);
#endif
#ifndef NO_AVX512_BF16
  if (__builtin_cpu_supports("avx512bf16")) tables.push_back(&cpu::avx512_bf16::kKernels);
#endif
#endif
  std::vector<KernelTest::ParamType> all;
  for (const Kernels* table : tables) {
    for (const Dtype dtype :
         {Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32, Dtype::kFloat64}) {
      all.emplace_back(table, dtype);
    }
  }
  return all;
}

std::string name_of(const testing::TestParamInfo<KernelTest::ParamType>& info) {
  const char* dtypes[] = {"", "fp16", "bf16", "fp32", "fp64"};
  const auto [table, dtype] = info.param;
  return std::string(table->name) + "_" + dtypes[static_cast<int>(dtype)];
}

}  // namespace fulmen::test
