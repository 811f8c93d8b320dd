// A whole decoding step of a sparse layer: project, append, select, attend. Calling these from
// Python would take longer than running them, on a GPU and for a small model on the CPU.
#include <cmath>

#include "torch_ext/backends.h"
#include "torch_ext/dispatch.h"
#include "torch_ext/key_tables.h"
#include "torch_ext/mask_arguments.h"
#include "torch_ext/merge_attention.h"
#include "torch_ext/projection.h"

namespace fulmen {
namespace {

// Of a [B,heads,S,dim] tensor, as transformers holds them.
View with_heads_last(const Tensor& x) {
  View view = view_of(x);
  std::swap(view.leading[1], view.leading[2]);
  return view;
}

// The new key goes to its `slots` of `index_keys`, or else to the last row. The query sees its
// `key_range`, or every key. `topk`, `keep_first` and `keep_last` count blocks.
Tensor decode_token(const Tensor& x, const OptionalTensor& q_input, const OptionalTensor& wq,
                    const Tensor& wk, const Tensor& norm_weight, const Tensor& norm_bias,
                    const Tensor& ww, const OptionalTensor& w_bias, const OptionalTensor& cos,
                    const OptionalTensor& sin, double eps, bool normalize_input, bool interleaved,
                    const Tensor& index_keys, const OptionalTensor& slots, const Tensor& q,
                    const Tensor& k, const Tensor& v, double scale, int64_t topk,
                    int64_t block_size, int64_t keep_first, int64_t keep_last,
                    const OptionalTensor& key_range, const OptionalTensor& block_start,
                    int64_t tail, int64_t seed) {
  const Checker check("_decode_token", "x", x);
  check.that(!has_derivative(q) && !has_derivative(k) && !has_derivative(v),
             "it has no backward pass, and no forward-mode derivative");
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  check.shape("x", x, "[B,1,hidden]", {kAny, 1, kAny});
  const SymInt batch = x.sym_size(0);
  check.shape("q", q, "[B,Ha,1,Da]", {batch, kAny, 1, kAny});
  check.shape("k", k, "[B,Hkv,Sk,Da]", {batch, kAny, kAny, q.sym_size(3)});
  check.shape("v", v, "[B,Hkv,Sk,Dv]", {batch, k.sym_size(1), k.sym_size(2), kAny});
  check.shape("index_keys", index_keys, "[B,1,Sk,D]", {batch, 1, k.sym_size(2), kAny});
  check.dtype("q", q, {at::kFloat, at::kBFloat16, at::kHalf});
  for (const Tensor* each : {&k, &v, &index_keys}) {
    check.dtype("each of the keys and values", *each, {q.scalar_type()});
  }
  check.divides("k", k.sym_size(1), "q", q.sym_size(1));
  for (const Tensor* each : {&q, &v}) check.head_size("each head", each->sym_size(3));
  check.that(std::isfinite(scale), "scale should be finite, got ", scale);
  if (q.is_meta()) return new_output(q, {batch, 1, q.sym_size(1), v.sym_size(3)}, q.scalar_type());

  const int64_t heads = q.size(1), keys = k.size(2);
  check.that(keys <= 1 << 30 && block_size >= 1 && topk >= 1 && topk < ceil_div(keys, block_size),
             "topk should be at least 1, and below the number of blocks, got ", topk);
  check.that(keep_first >= 0 && keep_last >= 0 && keep_first <= topk - keep_last,
             "keep_first and keep_last should fit in topk");
  check.that(tail >= 0 && tail <= kSpareSlots, "tail should lie in [0, ", kSpareSlots, "]");
  check.addressable({x.size(0), keys, heads, std::max(q.size(3), v.size(3))});
  MaskArguments seen{.key_range = key_range, .block_size = block_size, .block_start = block_start};
  Mask mask = seen.checked(check, x, SymInt(keys));

  const auto [queries, w] =
      project_into_cache(x, q_input, wq, wk, norm_weight, norm_bias, ww, w_bias, cos, sin, eps,
                         normalize_input, interleaved, index_keys.select(1, 0), slots);
  const Tensor selected = new_output(q, {batch, 1, topk}, at::kInt);
  const Operands index{w.size(2), wk.size(0), view_of(queries), with_heads_last(index_keys),
                       view_of(w)};
  const Backend backend(q);
  backend->indexer({mask, index}, TopkJob{topk, view_of(selected), keep_first, keep_last});

  const auto attend = [&](const Tensor& listed, int64_t size) {
    const Tensor out = new_output(q, {batch, 1, heads, v.size(3)}, q.scalar_type());
    const Tensor lse = new_output(q, {batch, heads, 1}, at::kFloat);
    AttentionParams p{mask, heads, k.size(1), q.size(3), v.size(3)};
    p.indices = view_of(listed), p.slots = listed.size(2) * size, p.block_size = size;
    if (size == 1) p.block_start = {};
    p.q = with_heads_last(q), p.k = with_heads_last(k), p.v = with_heads_last(v);
    p.scale = scale, p.out = view_of(out), p.lse = view_of(lse);
    backend->attention(p);
    return std::pair{out, lse};
  };
  const auto [out, lse] = attend(selected, block_size);
  if (tail == 0) return out;
  const auto [sampled, log_weight] =
      tail_keys(selected, key_range, block_size, block_start, keys, tail, seed);
  const auto [tail_out, tail_lse] = attend(sampled, 1);
  return std::get<0>(merge_attention(out, lse, tail_out, tail_lse.add_(log_weight)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_kernel<decode_token>(
      library,
      "_decode_token(Tensor x, Tensor? q_input, Tensor? wq, Tensor wk, Tensor norm_weight, "
      "Tensor norm_bias, Tensor ww, Tensor? w_bias, Tensor? cos, Tensor? sin, float eps, "
      "bool normalize_input, bool interleaved, Tensor(a!) index_keys, Tensor? slots, Tensor q, "
      "Tensor k, "
      "Tensor v, float scale, int topk, int block_size, int keep_first, int keep_last, "
      "Tensor? key_range, Tensor? block_start, int tail, int seed) -> Tensor");
}

}  // namespace fulmen
