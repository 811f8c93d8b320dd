#include "torch_ext/project_token.h"

#include <ATen/ops/linear.h>

#include <cmath>
#include <numeric>
#include <span>

#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

using Floats = std::span<float>;

Floats row_of(const Tensor& contiguous, int64_t row, int64_t size) {
  return {reinterpret_cast<float*>(bytes_of(contiguous)) + row * size, static_cast<size_t>(size)};
}

float mean_square(Floats x) {
  const auto add_square = [](double sum, double value) { return sum + value * value; };
  return std::accumulate(x.begin(), x.end(), 0.0, add_square) / x.size();
}

void normalize(Floats x, Floats to) {
  const float factor = 1 / std::max(std::sqrt(mean_square(x)), 1e-4f);
  for (size_t i = 0; i < x.size(); ++i) to[i] = x[i] * factor;
}

void layer_norm(Floats x, Floats weight, Floats bias, double eps) {
  const float mean = std::accumulate(x.begin(), x.end(), 0.0) / x.size();
  for (float& value : x) value -= mean;
  const float factor = 1 / std::sqrt(mean_square(x) + eps);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] * factor * weight[i] + bias[i];
}

void rotate(Floats x, Floats cos, Floats sin) {
  for (size_t i = 0, pairs = cos.size(); i < pairs; ++i) {
    const float a = x[i], b = x[pairs + i];
    x[i] = a * cos[i] - b * sin[i], x[pairs + i] = b * cos[i] + a * sin[i];
  }
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> project_token(const Tensor& x, const Tensor& wq,
                                                 const Tensor& wk, const Tensor& norm_weight,
                                                 const Tensor& norm_bias, const Tensor& ww,
                                                 const OptionalTensor& w_bias, const Tensor& cos,
                                                 const Tensor& sin, double eps,
                                                 bool normalize_input) {
  const Checker check("_project_token", "x", x);
  check.shape("x", x, "[B,1,hidden]", {kAny, 1, kAny});
  const int64_t batch = x.size(0), hidden = x.size(2);
  check.shape("wk", wk, "[D,hidden]", {kAny, hidden});
  check.shape("ww", ww, "[H,hidden]", {kAny, hidden});
  const int64_t dim = wk.size(0), heads = ww.size(0);
  check.addressable({batch, heads, dim, hidden});
  check.shape("wq", wq, "[H*D,hidden]", {heads * dim, hidden});
  check.shape("norm_weight", norm_weight, "[D]", {dim});
  check.shape("norm_bias", norm_bias, "[D]", {dim});
  if (w_bias) check.shape("w_bias", *w_bias, "[H]", {heads});
  check.that(cos.dim() > 0 && cos.sizes() == sin.sizes() && cos.size(-1) <= dim / 2,
             "cos and sin should have one shape, with at most D / 2 angles in a row");
  const int64_t pairs = cos.size(-1);
  check.that(cos.numel() == pairs || cos.numel() == batch * pairs, "cos should have 1 or B rows");
  for (const Tensor* each : {&x, &wq, &wk, &norm_weight, &norm_bias, &ww, &cos, &sin}) {
    check.dtype("each tensor", *each, {at::kFloat});
  }
  if (w_bias) check.dtype("w_bias", *w_bias, {at::kFloat});

  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor given = x.contiguous();
  const Tensor input = normalize_input ? new_output(x, x.sym_sizes(), at::kFloat) : given;
  for (int64_t b = 0; b < batch && normalize_input; ++b) {
    normalize(row_of(given, b, hidden), row_of(input, b, hidden));
  }
  const Tensor q = at::linear(input, wq), k = at::linear(input, wk);
  const Tensor w = at::linear(input, ww, w_bias);
  const Tensor gains = norm_weight.contiguous(), shifts = norm_bias.contiguous();
  const Tensor cosines = cos.contiguous(), sines = sin.contiguous();
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t row = cos.numel() == pairs ? 0 : b;
    const Floats c = row_of(cosines, row, pairs), s = row_of(sines, row, pairs);
    layer_norm(row_of(k, b, dim), row_of(gains, 0, dim), row_of(shifts, 0, dim), eps);
    rotate(row_of(k, b, dim), c, s);
    for (int64_t h = 0; h < heads; ++h) rotate(row_of(q, b * heads + h, dim), c, s);
    for (float& weight : row_of(w, b, heads)) weight /= std::sqrt(static_cast<float>(heads * dim));
  }
  return {q.view({batch, 1, heads, dim}), k, w};
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  library.def("_project_token(" FULMEN_PROJECTION_SCHEMA ") -> (Tensor, Tensor, Tensor)");
  library.impl("_project_token", torch::dispatch(c10::DispatchKey::CPU, project_token));
}

}  // namespace fulmen
