// matmul and addmm. Both are one private operator, which can also sum its result over batch
// dimensions; its gradients are then that operator again.
#include "torch_ext/matmul.h"

#include "torch_ext/backends.h"
#include "torch_ext/cpu_blas.h"
#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

using c10::SymDimVector;
using c10::SymIntArrayRef;

bool same(const SymInt& a, const SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }

bool is_one(const SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

std::optional<SymDimVector> broadcast(SymIntArrayRef a, SymIntArrayRef b) {
  if (a.size() < b.size()) std::swap(a, b);
  SymDimVector result(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) {
    SymInt& size = result[a.size() - b.size() + i];
    if (is_one(size)) {
      size = b[i];
    } else if (!is_one(b[i]) && !same(size, b[i])) {
      return std::nullopt;
    }
  }
  return result;
}

// Returns the batch shape. A vector counts as one row of a, or one column of b.
SymDimVector check_operands(const Checker& check, const Tensor& a, const Tensor& b) {
  check.that(a.dim() > 0 && b.dim() > 0, "a and b should have at least one dimension, got shapes ",
             a.sym_sizes(), " and ", b.sym_sizes());
  check.floating("a", a);
  check.floating("b", b);
  check.that(a.sym_size(-1).sym_eq(b.sym_size(b.dim() > 1 ? -2 : 0)),
             "a and b should have equal inner sizes, got shapes ", a.sym_sizes(), " and ",
             b.sym_sizes());
  const auto batch = broadcast(batch_of(a), batch_of(b));
  check.that(batch.has_value(), "the batch dimensions of a and b should broadcast, got shapes ",
             a.sym_sizes(), " and ", b.sym_sizes());
  return *batch;
}

void check_input(const Checker& check, const Tensor& input, SymIntArrayRef shape) {
  bool fits = input.dim() <= static_cast<int64_t>(shape.size());
  for (int64_t d = 1; fits && d <= input.dim(); ++d) {
    fits = is_one(input.sym_size(-d)) || same(input.sym_size(-d), shape[shape.size() - d]);
  }
  check.that(fits, "input should broadcast to the product's shape, ", shape, ", got ",
             input.sym_sizes());
  check.floating("input", input);
}

Strided strided(const Tensor& t) {
  return {bytes_of(t), dtype_of(t), t.sizes().vec(), t.strides().vec()};
}

Tensor product_kernel(const Tensor& a, const Tensor& b, const OptionalTensor& input,
                      const at::Scalar& beta, const at::Scalar& alpha, SymIntArrayRef batch,
                      at::ScalarType dtype) {
  const Checker check("_product", "a", a);
  check.that(a.dim() > 1 && b.dim() > 1, "a and b should be matrices, got shapes ", a.sym_sizes(),
             " and ", b.sym_sizes());
  check.that(broadcast(check_operands(check, a, b), batch).has_value(),
             "batch should broadcast with the operands, got ", batch);
  SymDimVector shape(batch.begin(), batch.end());
  shape.append({a.sym_size(-2), b.sym_size(-1)});
  if (input) check_input(check, *input, shape);
  Tensor out = new_output(a, shape, dtype);
  check.floating("the result", out);
  if (!a.is_meta()) multiply_into(check, out, a, b, input, beta.toDouble(), alpha.toDouble());
  return out;
}

Tensor product_front(const char* op, OptionalTensor input, const Tensor& given_a,
                     const Tensor& given_b, const at::Scalar& beta, const at::Scalar& alpha,
                     std::optional<at::ScalarType> out_dtype) {
  const Tensor a = autocast_operand(given_a), b = autocast_operand(given_b);
  const Checker check(op, "a", a);
  const SymDimVector batch = check_operands(check, a, b);
  check.dtype("b", b, {a.scalar_type()});
  const at::ScalarType dtype = out_dtype.value_or(a.scalar_type());
  check.one_of("out_dtype", dtype, {a.scalar_type(), accumulator_of(a)});
  check.that(!beta.isComplex() && !alpha.isComplex(), "beta and alpha should be real, got complex");

  if (input) {
    SymDimVector shape = batch;
    if (a.dim() > 1) shape.push_back(a.sym_size(-2));
    if (b.dim() > 1) shape.push_back(b.sym_size(-1));
    check_input(check, *input, shape);
    input = dtype == at::kFloat ? autocast_fp32(*input) : autocast_operand(*input);
    check.dtype("input", *input, {a.scalar_type(), dtype});
    if (b.dim() == 1) input = input->unsqueeze(-1);
    if (a.dim() == 1 && input->dim() > 0) input = input->unsqueeze(-2);
  }
  Tensor out = call_product(a.dim() == 1 ? a.unsqueeze(0) : a, b.dim() == 1 ? b.unsqueeze(1) : b,
                            input, beta, alpha, batch, dtype);
  if (a.dim() == 1) out = out.squeeze(-2);
  return b.dim() == 1 ? out.squeeze(-1) : out;
}

Tensor matmul(const Tensor& a, const Tensor& b, std::optional<at::ScalarType> out_dtype) {
  return product_front("matmul", std::nullopt, a, b, 0, 1, out_dtype);
}

Tensor addmm(const Tensor& input, const Tensor& a, const Tensor& b, const at::Scalar& beta,
             const at::Scalar& alpha, std::optional<at::ScalarType> out_dtype) {
  return product_front("addmm", input, a, b, beta, alpha, out_dtype);
}

}  // namespace

void multiply_into(const Checker& check, const Tensor& out, const Tensor& a, const Tensor& b,
                   const OptionalTensor& input, double beta, double alpha) {
  if (out.numel() == 0) return;
  const double work = 1.0 * a.numel() * b.size(-1) + 1.0 * b.numel() * a.size(-2);
  check.that(work < 0x1p56, "the sizes are too large: a is ", a.sizes(), " and b ", b.sizes());
  const Product product =
      plan_product(strided(a), strided(b), input ? std::optional(strided(*input)) : std::nullopt,
                   strided(out), alpha, beta);
  const Backend backend(a);
  if (!backend.is_cpu() || !run_on_cpu_blas(product)) backend->product(product);
}

Tensor call_product(const Tensor& a, const Tensor& b, const OptionalTensor& input,
                    const at::Scalar& beta, const at::Scalar& alpha, SymIntArrayRef batch,
                    at::ScalarType dtype) {
  return call<product_kernel>("fulmen::_product", a, b, input, beta, alpha, batch, dtype);
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<matmul>(library,
                       "matmul(Tensor a, Tensor b, *, ScalarType? out_dtype=None) -> Tensor");
  define_front<addmm>(library,
                      "addmm(Tensor input, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1, "
                      "ScalarType? out_dtype=None) -> Tensor");
  define_kernel<product_kernel>(library,
                                "_product(Tensor a, Tensor b, Tensor? input, Scalar beta, "
                                "Scalar alpha, SymInt[] batch, ScalarType dtype) -> Tensor");
}

}  // namespace fulmen
