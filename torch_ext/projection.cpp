#include "torch_ext/projection.h"

#include <cmath>

#include "torch_ext/backends.h"
#include "torch_ext/dispatch.h"
#include "torch_ext/matmul.h"

namespace fulmen {
namespace {

// [S,pairs], [1,S,pairs] or [B,S,pairs].
View checked_angles(const Checker& check, const char* name, const Tensor& angles, const Tensor& x,
                    const SymInt& pairs) {
  check.floating(name, angles);
  const bool is_shared = angles.dim() != 3 || is_one(angles.sym_size(0));
  angles.dim() == 3 ? check.shape(name, angles, "[B,S,pairs]",
                                  {is_shared ? 1 : x.sym_size(0), x.sym_size(1), pairs})
                    : check.shape(name, angles, "[S,pairs]", {x.sym_size(1), pairs});
  View view = view_of(angles);
  if (angles.dim() == 2) view.leading[1] = view.leading[0];
  if (is_shared) view.leading[0] = 0;
  return view;
}

void check_cache(const Checker& check, const Tensor& cache, const OptionalTensor& slots,
                 const Tensor& x, const SymInt& dim) {
  check.floating("cache", cache);
  check.shape("cache", cache, "[pages,page_size,D]",
              {slots ? kAny : std::optional(x.sym_size(0)), kAny, dim});
  if (!slots)
    return check.that(cache.sym_size(1).sym_ge(x.sym_size(1)),
                      "cache should have a row for each token");
  check.shape("slots", *slots, "[B*S]", {x.sym_size(0) * x.sym_size(1)});
  check.integer("slots", *slots);
}

// q, k and w. Without `wq` there are no heads. `x` may be narrower than fp32 weights.
std::tuple<Tensor, Tensor, Tensor> project(const Tensor& x, const OptionalTensor& q_input,
                                           const OptionalTensor& wq, const Tensor& wk,
                                           const Tensor& norm_weight, const Tensor& norm_bias,
                                           const Tensor& ww, const OptionalTensor& w_bias,
                                           const OptionalTensor& cos, const OptionalTensor& sin,
                                           double eps, bool normalize_input, bool interleaved,
                                           const OptionalTensor& cache,
                                           const OptionalTensor& slots) {
  const Checker check("_project_tokens", "x", x);
  const Tensor& for_q = q_input ? *q_input : x;
  check.shape("x", x, "[B,S,hidden]", {kAny, kAny, kAny});
  const SymInt batch = x.sym_size(0), tokens = x.sym_size(1), hidden = x.sym_size(2);
  check.shape("q_input", for_q, "[B,S,q_input_size]", {batch, tokens, kAny});
  check.shape("wk", wk, "[D,hidden]", {kAny, hidden});
  check.shape("ww", ww, "[H,hidden]", {kAny, hidden});
  const SymInt dim = wk.sym_size(0), heads = wq ? ww.sym_size(0) : 0;
  check.head_size("wk", dim);
  check.head_size("ww", heads);
  if (wq) check.shape("wq", *wq, "[H*D,q_input_size]", {heads * dim, for_q.sym_size(2)});
  check.shape("norm_weight", norm_weight, "[D]", {dim});
  check.shape("norm_bias", norm_bias, "[D]", {dim});
  if (w_bias) check.shape("w_bias", *w_bias, "[H]", {ww.sym_size(0)});
  check.floating("x", x);
  check.dtype("q_input", for_q, {x.scalar_type()});
  check.dtype("wk", wk, {x.scalar_type(), accumulator_of(x)});
  check.dtype("wq", wq.value_or(wk), {wk.scalar_type()});
  if (cache) check_cache(check, *cache, slots, x, dim);
  for (const Tensor& each : {norm_weight, norm_bias, ww, w_bias.value_or(x)}) {
    check.floating("each of the other parameters", each);
  }
  check.that(cos.has_value() == sin.has_value() && (!cos || cos->dim() > 0),
             "cos and sin should be two tables, or None");
  const SymInt pairs = cos ? cos->sym_size(-1) : 0;
  check.that(pairs.sym_le(dim / 2), "cos should have at most D / 2 angles in a row, got ", pairs);
  ProjectionParams p{.interleaved = interleaved, .eps = eps};
  if (cos) p.cos = checked_angles(check, "cos", *cos, x, pairs);
  if (sin) p.sin = checked_angles(check, "sin", *sin, x, pairs);

  const Tensor q = new_output(x, {batch, tokens, heads, dim}, wk.scalar_type());
  const Tensor k = new_output(x, {batch, tokens, dim}, wk.scalar_type());
  const Tensor w = new_output(x, {batch, tokens, heads}, accumulator_of(x));
  const Tensor k_out = cache.value_or(k);
  const Tensor q_out =
      k_out.dtype() == q.dtype() ? q : new_output(x, q.sym_sizes(), k_out.scalar_type());
  if (x.is_meta() || x.size(0) == 0 || x.size(1) == 0) return {q_out, k, w};

  const Backend backend(x);
  const bool is_fp32 = wk.scalar_type() == at::kFloat && ww.scalar_type() == at::kFloat;
  if (!backend.is_cpu() && is_fp32 && x.size(0) * x.size(1) <= ProjectionParams::kFewTokens) {
    p.factors = {view_of(x), view_of(for_q), view_of(wq), view_of(wk), view_of(ww), for_q.size(2)};
  } else {
    // cuBLAS takes operands of one dtype.
    const auto operand = [&](const Tensor& t) { return backend.is_cpu() ? t : t.to(wk.dtype()); };
    const Tensor input = operand(x);
    if (wq) project_into(check, q.flatten(2), q_input ? operand(*q_input) : input, *wq);
    project_into(check, w, input, ww), project_into(check, k, input, wk);
  }
  p.q_out = view_of(q_out), p.cache = view_of(k_out), p.slots = view_of(slots);
  p.pages = k_out.size(0), p.page_size = k_out.size(1);
  p.batch = x.size(0), p.tokens = x.size(1), p.hidden = x.size(2);
  p.heads = q.size(2), p.dim = q.size(3), p.pairs = pairs.expect_int();
  p.q = view_of(q), p.k = view_of(k), p.w = view_of(w), p.q_is_of_x = !q_input;
  if (normalize_input) p.x = view_of(x);
  p.gain = view_of(norm_weight), p.shift = view_of(norm_bias), p.bias = view_of(w_bias);
  p.w_scale = 1 / std::sqrt(1.0 * p.heads * p.dim);
  backend->finish_projection(p);
  return {q_out, k, w};
}

std::tuple<Tensor, Tensor, Tensor> project_tokens(
    const Tensor& x, const OptionalTensor& q_input, const OptionalTensor& wq, const Tensor& wk,
    const Tensor& norm_weight, const Tensor& norm_bias, const Tensor& ww,
    const OptionalTensor& w_bias, const OptionalTensor& cos, const OptionalTensor& sin, double eps,
    bool normalize_input, bool interleaved) {
  return project(x, q_input, wq, wk, norm_weight, norm_bias, ww, w_bias, cos, sin, eps,
                 normalize_input, interleaved, {}, {});
}

}  // namespace

std::tuple<Tensor, Tensor> project_into_cache(const Tensor& x, const OptionalTensor& q_input,
                                              const OptionalTensor& wq, const Tensor& wk,
                                              const Tensor& norm_weight, const Tensor& norm_bias,
                                              const Tensor& ww, const OptionalTensor& w_bias,
                                              const OptionalTensor& cos, const OptionalTensor& sin,
                                              double eps, bool normalize_input, bool interleaved,
                                              const Tensor& cache, const OptionalTensor& slots) {
  const auto [q, k, w] = project(x, q_input, wq, wk, norm_weight, norm_bias, ww, w_bias, cos, sin,
                                 eps, normalize_input, interleaved, cache, slots);
  return {q, w};
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_kernel<project_tokens>(
      library,
      "_project_tokens(Tensor x, Tensor? q_input, Tensor? wq, Tensor wk, Tensor norm_weight, "
      "Tensor norm_bias, Tensor ww, Tensor? w_bias, Tensor? cos, Tensor? sin, float eps, "
      "bool normalize_input, bool interleaved) -> (Tensor, Tensor, Tensor)");
  define_kernel<project_into_cache>(
      library,
      "_project_into_cache(Tensor x, Tensor? q_input, Tensor? wq, Tensor wk, Tensor norm_weight, "
      "Tensor norm_bias, Tensor ww, Tensor? w_bias, Tensor? cos, Tensor? sin, float eps, "
      "bool normalize_input, bool interleaved, Tensor(a!) cache, Tensor? slots) -> (Tensor, "
      "Tensor)");
  // Nothing that needs a gradient is sent here.
  for (const char* name : {"_project_tokens", "_project_into_cache"}) {
    library.impl(
        name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  }
}

}  // namespace fulmen
