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

}  // namespace

std::tuple<Tensor, Tensor, Tensor> project_tokens(
    const Tensor& x, const OptionalTensor& q_input, const OptionalTensor& wq, const Tensor& wk,
    const Tensor& norm_weight, const Tensor& norm_bias, const Tensor& ww,
    const OptionalTensor& w_bias, const OptionalTensor& cos, const OptionalTensor& sin, double eps,
    bool normalize_input, bool interleaved) {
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
  for (const Tensor& each : {for_q, wq.value_or(x), wk}) {
    check.dtype("each of q_input, wq and wk", each, {x.scalar_type()});
  }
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

  const Tensor q = new_output(x, {batch, tokens, heads, dim}, x.scalar_type());
  const Tensor k = new_output(x, {batch, tokens, dim}, x.scalar_type());
  const Tensor w = new_output(x, {batch, tokens, heads}, accumulator_of(x));
  if (x.is_meta() || x.size(0) == 0 || x.size(1) == 0) return {q, k, w};

  if (wq) project_into(check, q.flatten(2), for_q, *wq), project_into(check, w, x, ww);
  project_into(check, k, x, wk);
  p.batch = x.size(0), p.tokens = x.size(1), p.hidden = x.size(2);
  p.heads = q.size(2), p.dim = q.size(3), p.pairs = pairs.expect_int();
  p.q = view_of(q), p.k = view_of(k), p.w = view_of(w), p.q_is_of_x = !q_input;
  if (normalize_input) p.x = view_of(x);
  p.gain = view_of(norm_weight), p.shift = view_of(norm_bias), p.bias = view_of(w_bias);
  p.w_scale = 1 / std::sqrt(1.0 * p.heads * p.dim);
  Backend(x)->finish_projection(p);
  return {q, k, w};
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_kernel<project_tokens>(
      library,
      "_project_tokens(Tensor x, Tensor? q_input, Tensor? wq, Tensor wk, Tensor norm_weight, "
      "Tensor norm_bias, Tensor ww, Tensor? w_bias, Tensor? cos, Tensor? sin, float eps, "
      "bool normalize_input, bool interleaved) -> (Tensor, Tensor, Tensor)");
  // Nothing that needs a gradient is sent here.
  library.impl("_project_tokens",
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace fulmen
