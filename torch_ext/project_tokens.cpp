#include "torch_ext/project_tokens.h"

#include <ATen/Parallel.h>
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

// Several running sums, which the compiler can keep in vectors.
float dot(Floats a, Floats b) {
  constexpr size_t kSums = 16;
  float sums[kSums] = {};
  size_t i = 0;
  for (; i + kSums <= a.size(); i += kSums) {
    for (size_t j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  return std::inner_product(a.begin() + i, a.end(), b.begin() + i, std::reduce(sums, sums + kSums));
}

float mean_square(Floats x) { return dot(x, x) / x.size(); }

void multiply(Floats x, float factor) {
  for (float& value : x) value *= factor;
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

std::tuple<Tensor, Tensor, Tensor> project_tokens(const Tensor& x, const Tensor& wq,
                                                  const Tensor& wk, const Tensor& norm_weight,
                                                  const Tensor& norm_bias, const Tensor& ww,
                                                  const OptionalTensor& w_bias, const Tensor& cos,
                                                  const Tensor& sin, double eps,
                                                  bool normalize_input) {
  const Checker check("_project_tokens", "x", x);
  check.shape("x", x, "[B,S,hidden]", {kAny, kAny, kAny});
  const int64_t batch = x.size(0), length = x.size(1), hidden = x.size(2);
  check.shape("wk", wk, "[D,hidden]", {kAny, hidden});
  check.shape("ww", ww, "[H,hidden]", {kAny, hidden});
  const int64_t dim = wk.size(0), heads = ww.size(0);
  check.addressable({batch, length, heads, dim, hidden});
  check.shape("wq", wq, "[H*D,hidden]", {heads * dim, hidden});
  check.shape("norm_weight", norm_weight, "[D]", {dim});
  check.shape("norm_bias", norm_bias, "[D]", {dim});
  if (w_bias) check.shape("w_bias", *w_bias, "[H]", {heads});
  check.that(cos.dim() > 0 && cos.sizes() == sin.sizes() && cos.size(-1) <= dim / 2,
             "cos and sin should have one shape, with at most D / 2 angles in a row");
  const int64_t pairs = cos.size(-1);
  const bool shares_angles = cos.numel() == length * pairs;
  check.that(shares_angles || cos.numel() == batch * length * pairs,
             "cos should have S or B * S rows");
  for (const Tensor* each : {&x, &wq, &wk, &norm_weight, &norm_bias, &ww, &cos, &sin}) {
    check.dtype("each tensor", *each, {at::kFloat});
  }
  if (w_bias) check.dtype("w_bias", *w_bias, {at::kFloat});

  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // The input's norm is applied to the products, which are much narrower.
  const Tensor input = x.contiguous(), q = at::linear(input, wq), k = at::linear(input, wk);
  const Tensor w = new_output(x, {batch, length, heads}, at::kFloat);
  const Tensor gains = norm_weight.contiguous(), shifts = norm_bias.contiguous();
  const Tensor cosines = cos.contiguous(), sines = sin.contiguous(), of_heads = ww.contiguous();
  const Tensor biases = w_bias ? w_bias->contiguous() : Tensor();
  const float head_factor = 1 / std::sqrt(static_cast<float>(heads * dim));
  at::parallel_for(0, batch * length, 256, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      const Floats token = row_of(input, t, hidden), key = row_of(k, t, dim);
      const float factor = normalize_input ? 1 / std::max(std::sqrt(mean_square(token)), 1e-4f) : 1;
      const int64_t row = shares_angles ? t % length : t;
      const Floats c = row_of(cosines, row, pairs), s = row_of(sines, row, pairs);
      multiply(key, factor);
      layer_norm(key, row_of(gains, 0, dim), row_of(shifts, 0, dim), eps);
      rotate(key, c, s);
      for (int64_t h = 0; h < heads; ++h) {
        const Floats query = row_of(q, t * heads + h, dim);
        multiply(query, factor);
        rotate(query, c, s);
        const float bias = w_bias ? row_of(biases, 0, heads)[h] : 0;
        row_of(w, t, heads)[h] =
            (dot(token, row_of(of_heads, h, hidden)) * factor + bias) * head_factor;
      }
    }
  });
  return {q.view({batch, length, heads, dim}), k, w};
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  library.def("_project_tokens(" FULMEN_PROJECTION_SCHEMA ") -> (Tensor, Tensor, Tensor)");
  library.impl("_project_tokens", torch::dispatch(c10::DispatchKey::CPU, project_tokens));
}

}  // namespace fulmen
