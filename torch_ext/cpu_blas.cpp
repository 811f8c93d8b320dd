#include "torch_ext/cpu_blas.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <cmath>

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/runtime.h"
#include "torch_ext/tensors.h"

namespace fulmen {
namespace {

// Multiply-adds for each thread: a few tenths of a second.
constexpr double kWorkPerBlasCall = 0x1p33;

// Whether BLAS serves it well, and within the contract.
bool is_ordinary(const Product& p) {
  constexpr int64_t kShortestSide = 128;
  const bool sized = std::min({p.m, p.n, p.k}) >= kShortestSide && p.k <= kLongestBlasDepth;
  const bool one_dtype = p.a.dtype == p.out.dtype && p.b.dtype == p.out.dtype &&
                         (!p.input || p.input.dtype == p.out.dtype);
  return sized && p.summed.empty() && p.batch.size() <= 1 && one_dtype && p.alpha != 0 &&
         blas_layout(p.a, p.m, p.k) && blas_layout(p.b, p.k, p.n);
}

// The dtype as BLAS takes it, if BLAS is the one to take it.
std::optional<at::ScalarType> blas_dtype(Dtype dtype) {
  const std::string_view instruction_set = cpu::kernels().name;
  const at::Context& context = at::globalContext();
  if (dtype == Dtype::kBFloat16) {
    // Only oneDNN is fast at bf16, and only with an instruction for it.
    const bool fast = instruction_set == "avx512_bf16" && at::hasMKLDNN();
    return fast && context.userEnabledMkldnn() ? std::optional(at::kBFloat16) : std::nullopt;
  }
#ifdef __x86_64__
  // MKL leaves AVX-512 unused on AMD's CPUs.
  if (__builtin_cpu_is("amd") && instruction_set.substr(0, 6) == "avx512") return std::nullopt;
#endif
  if (dtype == Dtype::kFloat64) return at::kDouble;
  // set_float32_matmul_precision("medium") would round the operands to bf16.
  const auto precision =
      context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  if (dtype == Dtype::kFloat32 && precision != at::Float32Precision::BF16) return at::kFloat;
  return std::nullopt;
}

}  // namespace

bool run_on_cpu_blas(const Product& p) {
  if (!is_ordinary(p)) return false;
  const std::optional<at::ScalarType> dtype = blas_dtype(p.out.dtype);
  if (!dtype) return false;
  const Loop batch = p.batch.empty() ? Loop{1, {}} : p.batch[0];
  const auto tensor = [&](MatrixView matrix, int64_t stride, int64_t rows, int64_t columns) {
    return at::from_blob(matrix.data, {batch.size, rows, columns},
                         {stride, matrix.row_stride, matrix.column_stride}, at::dtype(*dtype));
  };
  const at::Tensor a = tensor(p.a, batch.strides.a, p.m, p.k);
  const at::Tensor b = tensor(p.b, batch.strides.b, p.k, p.n);
  at::Tensor out = tensor(p.out, batch.strides.out, p.m, p.n);
  const at::Tensor input = p.input ? tensor(p.input, batch.strides.input, p.m, p.n) : out;
  const double beta = p.input ? p.beta : 0;

  // baddbmm would copy any other operand, a broadcast one for each entry of the batch.
  const auto dense = [](const at::Tensor& t) {
    return t.is_contiguous() || t.mT().is_contiguous();
  };
  if (batch.size > 1 && !(dense(a) && dense(b) && out.is_contiguous())) return false;

  // BLAS cannot be interrupted, so a long product goes to it in parts.
  const double parts = 1.0 * p.m * p.n * p.k / (kWorkPerBlasCall * cpu::thread_count());
  if (batch.size > 1 && parts <= 1) {
    const auto step = static_cast<int64_t>(std::min<double>(1 / parts, batch.size));
    for (int64_t first = 0; first < batch.size; first += step) {
      cpu::check_interrupt();
      const auto part = [&](const at::Tensor& t) { return t.slice(0, first, first + step); };
      at::Tensor result = part(out);
      at::cpu::baddbmm_out(result, p.input ? part(input) : result, part(a), part(b), beta, p.alpha);
    }
    return true;
  }
  const int dim = p.m >= p.n ? 0 : 1;
  const int64_t size = std::max(p.m, p.n), step = ceil_div(size, std::ceil(parts));
  for (int64_t entry = 0; entry < batch.size; ++entry) {
    for (int64_t first = 0; first < size; first += step) {
      cpu::check_interrupt();
      const auto part = [&](const at::Tensor& t, bool is_cut = true) {
        return is_cut && step < size ? t[entry].slice(dim, first, first + step) : t[entry];
      };
      at::Tensor result = part(out);
      at::cpu::addmm_out(result, p.input ? part(input) : result, part(a, dim == 0),
                         part(b, dim == 1), beta, p.alpha);
    }
  }
  return true;
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  library.def("_uses_blas(ScalarType dtype) -> bool",
              [](at::ScalarType dtype) { return blas_dtype(dtype_of(dtype)).has_value(); });
}

}  // namespace fulmen
