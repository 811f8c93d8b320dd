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

SymIntArrayRef batch_of(SymIntArrayRef shape) {
  return shape.slice(0, std::max<size_t>(shape.size(), 2) - 2);
}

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

// Returns the shape of a @ b.
SymDimVector check_operands(const Checker& check, const Tensor& a, const Tensor& b) {
  check.that(a.dim() > 0 && b.dim() > 0, "a and b should have at least one dimension, got shapes ",
             a.sym_sizes(), " and ", b.sym_sizes());
  check.floating("a", a);
  check.floating("b", b);
  check.that(same(a.sym_size(-1), b.sym_size(b.dim() > 1 ? -2 : 0)),
             "a and b should have equal inner sizes, got shapes ", a.sym_sizes(), " and ",
             b.sym_sizes());
  auto shape = broadcast(batch_of(a.sym_sizes()), batch_of(b.sym_sizes()));
  check.that(shape.has_value(), "the batch dimensions of a and b should broadcast, got shapes ",
             a.sym_sizes(), " and ", b.sym_sizes());
  if (a.dim() > 1) shape->push_back(a.sym_size(-2));
  if (b.dim() > 1) shape->push_back(b.sym_size(-1));
  return std::move(*shape);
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

Tensor viewed(Matrices x) {
  Tensor t = x.has_columns ? x.tensor : x.tensor.unsqueeze(-1);
  if (!x.has_rows) t = t.unsqueeze(-2);
  return x.is_transposed ? t.mT() : t;
}

// The sizes and strides that viewed() would give.
class Layout {
 public:
  Layout(Matrices x) : tensor_(x.tensor), sizes_(tensor_.sizes()), strides_(tensor_.strides()) {
    for (c10::DimVector* each : {&sizes_, &strides_}) {
      if (!x.has_columns) each->push_back(1);
      if (!x.has_rows && !each->empty()) each->insert(each->end() - 1, 1);
      if (x.is_transposed) std::swap(each->end()[-1], each->end()[-2]);
    }
  }

  operator Strided() const {
    return {bytes_of(tensor_), dtype_of(tensor_), sizes_.data(), strides_.data(),
            std::ssize(sizes_)};
  }

 private:
  const Tensor& tensor_;
  c10::DimVector sizes_, strides_;
};

void run_product(const Product& product, const Tensor& on) {
  const Backend backend(on);
  if (!backend.is_cpu() || !run_on_cpu_blas(product)) backend->product(product);
}

Tensor product_kernel(const Tensor& a, const Tensor& b, const OptionalTensor& input,
                      const at::Scalar& beta, const at::Scalar& alpha,
                      std::optional<at::ScalarType> out_dtype, at::OptionalSymIntArrayRef summed) {
  const Checker check(input ? "addmm" : "matmul", "a", a);
  const SymDimVector whole = check_operands(check, a, b);
  const SymIntArrayRef shape = summed.value_or(whole);
  const at::ScalarType dtype = out_dtype.value_or(a.scalar_type());
  if (summed) {  // a gradient's operands may have any float types
    check.that(std::min<int64_t>({a.dim(), b.dim(), std::ssize(shape)}) > 1 &&
                   same(shape.back(), whole.back()) && same(shape.end()[-2], whole.end()[-2]) &&
                   broadcast(whole, shape),
               "shape should broadcast with the product's, ", SymIntArrayRef(whole), ", got ",
               shape);
    check.one_of("out_dtype", dtype, {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble});
  } else {
    check.dtype("b", b, {a.scalar_type()});
    check.one_of("out_dtype", dtype, {a.scalar_type(), accumulator_of(a)});
  }
  check.that(!beta.isComplex() && !alpha.isComplex(), "beta and alpha should be real, got complex");
  if (input) check_input(check, *input, shape);
  if (input && !summed) check.dtype("input", *input, {a.scalar_type(), dtype});
  Tensor out = new_output(a, shape, dtype);
  if (!a.is_meta()) multiply_into(check, out, a, b, input, beta.toDouble(), alpha.toDouble());
  return out;
}

Tensor matmul(const Tensor& a, const Tensor& b, std::optional<at::ScalarType> out_dtype) {
  return call_product(autocast_operand(a), autocast_operand(b), {}, 1, 1, out_dtype);
}

Tensor addmm(const Tensor& input, const Tensor& a, const Tensor& b, const at::Scalar& beta,
             const at::Scalar& alpha, std::optional<at::ScalarType> out_dtype) {
  return call_product(autocast_operand(a), autocast_operand(b),
                      out_dtype == at::kFloat ? autocast_fp32(input) : autocast_operand(input),
                      beta, alpha, out_dtype);
}

// For nn.Linear. Transposing the weight in Python would take as long as a small product.
Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  return bias ? addmm(*bias, input, weight.t(), 1, 1, {}) : matmul(input, weight.t(), {});
}

}  // namespace

void multiply_into(const Checker& check, const Tensor& out, const Tensor& a, const Tensor& b,
                   const OptionalTensor& input, double beta, double alpha) {
  if (out.numel() == 0) return;
  const bool has_rows = a.dim() > 1, has_columns = b.dim() > 1;
  const double work = 1.0 * a.numel() * (has_columns ? b.size(-1) : 1) +
                      1.0 * b.numel() * (has_rows ? a.size(-2) : 1);
  check.that(work < 0x1p56, "the sizes are too large: a is ", a.sizes(), " and b ", b.sizes());
  const Layout added({input ? *input : out, has_rows, has_columns});
  run_product(plan_product(Layout({a, has_rows}), Layout({b, true, has_columns}),
                           input ? std::optional<Strided>(added) : std::nullopt,
                           Layout({out, has_rows, has_columns}), alpha, beta),
              a);
}

void project_into(const Checker& check, const Tensor& out, const Tensor& x, const Tensor& weight) {
  if (out.numel() == 0) return;
  check.addressable({x.size(0), x.size(1), x.size(2), weight.size(0)});
  Product product = plan_product(Layout({x}), Layout(Matrices{weight}.transposed()), std::nullopt,
                                 Layout({out}), 1, 0);
  product.rows_are_independent = true;
  Backend(x)->product(product);
}

Tensor product_gradient(Matrices a, Matrices b, const at::Scalar& alpha, SymIntArrayRef shape,
                        at::ScalarType dtype) {
  const bool is_vector = shape.size() == 1;
  if (is_plain(a.tensor) &&
      is_plain(b.tensor)) {  // the views would cost as much as a small product
    Tensor out = new_output(a.tensor, shape, dtype);
    if (out.numel() == 0) return out;
    run_product(plan_product(Layout(a), Layout(b), std::nullopt, Layout({out, !is_vector}),
                             alpha.toDouble(), 0),
                out);
    return out;
  }
  const SymDimVector matrices = is_vector ? SymDimVector{1, shape[0]} : SymDimVector(shape);
  const Tensor sum = call_product(viewed(a), viewed(b), {}, 1, alpha, dtype, matrices);
  return is_vector ? sum.squeeze(0) : sum;
}

Tensor call_product(const Tensor& a, const Tensor& b, const OptionalTensor& input,
                    const at::Scalar& beta, const at::Scalar& alpha,
                    std::optional<at::ScalarType> dtype, at::OptionalSymIntArrayRef shape) {
  return call<product_kernel>("fulmen::_product", a, b, input, beta, alpha, dtype, shape);
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<matmul>(library,
                       "matmul(Tensor a, Tensor b, *, ScalarType? out_dtype=None) -> Tensor");
  define_front<addmm>(library,
                      "addmm(Tensor input, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1, "
                      "ScalarType? out_dtype=None) -> Tensor");
  define_front<linear>(library, "_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor");
  define_kernel<product_kernel>(
      library,
      "_product(Tensor a, Tensor b, Tensor? input, Scalar beta, Scalar alpha, "
      "ScalarType? dtype, SymInt[]? shape) -> Tensor");
}

}  // namespace fulmen
