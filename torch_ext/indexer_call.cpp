#include "torch_ext/indexer_call.h"

#include <ATen/Context.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/from_blob.h>

#include <cmath>

#include "torch_ext/backends.h"
#include "torch_ext/group.h"

namespace fulmen {

FrontArguments::FrontArguments(const char* op, const Tensor& q, const Tensor& k, const Tensor& w,
                               const MaskArguments& mask, std::optional<bool> causal)
    : q(autocast_operand(q)),
      k(autocast_operand(k)),
      w(autocast_fp32(w)),
      mask(mask.with_causal(Checker(op, "q", q), q, k, causal)) {
  Checker(op, "q", q)
      .that(mask.indices || (mask.block_size == 1 && !mask.block_start),
            "block_size and block_start should come with indices");
}

IndexerCall::IndexerCall(const char* op, const Tensor& q, const Tensor& k, const Tensor& w,
                         const MaskArguments& given, bool relu)
    : check(op, "q", q), mask(given), q_(q), k_(k), w_(w) {
  check.shape("q", q, "[B,Sq,H,D]", {kAny, kAny, kAny, kAny});
  batch = q.sym_size(0);
  queries = q.sym_size(1);
  check.shape("k", k, mask.page_table ? "[pages,page_size,D]" : "[B,Sk,D]",
              {mask.outer_size(q), kAny, q.sym_size(3)});
  keys = mask.keys(check, k);
  check.shape("w", w, "[B,Sq,H]", {batch, queries, q.sym_size(2)});
  check.head_size("q", q.sym_size(3));
  check.floating("q", q);
  check.dtype("k", k, {q.scalar_type()});
  check.dtype("w", w, {q.scalar_type(), at::kFloat});
  const Mask visible = mask.checked(check, q, k);
  columns = mask.indices ? mask.slots() : keys;
  if (q.is_meta()) return;
  params = {visible, {q.size(2), q.size(3), view_of(q), view_of(k), view_of(w), relu}};
}

void IndexerCall::set_teacher(const Tensor& attn_q, const Tensor& attn_k,
                              const OptionalTensor& attn_lse, double attn_scale, int64_t pool_size,
                              std::string_view pool) {
  check.that(pool_size >= 1 && pool_size <= 1 << 16,
             "pool_size should lie between 1 and 65536, got ", pool_size);
  check.that(pool == "sum" || pool == "max", "pool should be 'sum' or 'max', got '", pool, "'");
  check.shape("attn_q", attn_q, "[B,Sq,Ha,Da]", {batch, queries, kAny, kAny});
  check.shape("attn_k", attn_k, "[B,Sk,Hkv,Da]",
              {batch, pool_size == 1 ? std::optional(keys) : kAny, kAny, attn_q.sym_size(3)});
  check.that(attn_k.sym_size(1).sym_ge(keys * pool_size),
             "attn_k should have pool_size keys for each of k's, ", keys * pool_size,
             " in all, got ", attn_k.sym_size(1));
  check.that(
      !mask.indices ||
          1.0 * std::max(keys.maybe_as_int(), columns.maybe_as_int()).value_or(0) * pool_size <=
              1 << 30,
      "with indices, the pools should hold at most 2^30 keys, got ", keys, " of ", pool_size);
  check.head_size("attn_q", attn_q.sym_size(3));
  check.floating("attn_q", attn_q);
  check.dtype("attn_k", attn_k, {attn_q.scalar_type()});
  const SymInt heads = attn_q.sym_size(2);
  check.divides("attn_k", attn_k.sym_size(2), "attn_q", heads);
  check.that(std::isfinite(attn_scale), "attn_scale should be finite, got ", attn_scale);
  if (attn_lse) {
    check.shape("attn_lse", *attn_lse, "[B,Ha,Sq]", {batch, heads, queries});
    check.dtype("attn_lse", *attn_lse, {at::kFloat, at::kDouble});
  }
  if (q_.is_meta()) return;
  params.teacher = {attn_q.size(2),  attn_k.size(2),    attn_q.size(3), view_of(attn_q),
                    view_of(attn_k), view_of(attn_lse), attn_scale};
  params.teacher.pool_size = pool_size, params.teacher.pools_by_max = pool == "max";
}

void IndexerCall::set_max_keys(const MaxKeys& max_keys) {
  if (!max_keys) return;
  check.that(mask.key_range.has_value(), "max_keys should come with a key_range");
  check.that(max_keys->sym_ge(0), "max_keys should be at least 0, got ", *max_keys);
  if (q_.is_meta() || mask.key_range->numel() == 0) return;
  params.longest_range = max_keys->expect_int();
  const Tensor longest = mask.key_range->to(at::kLong).clamp(0, params.keys).diff().max();
  if (!longest.is_cpu()) {  // looking would synchronise
    return at::_assert_async(longest.le(params.longest_range),
                             "fulmen: a key_range is longer than max_keys");
  }
  check.that(longest.item<int64_t>() <= params.longest_range,
             "max_keys should be at least the longest key_range, ", longest.item<int64_t>(),
             ", got ", params.longest_range);
}

View IndexerCall::per_pair(const char* name, const Tensor& tensor) const {
  check.shape(name, tensor, mask.indices ? "[B,Sq,K]" : "[B,Sq,Sk]", {batch, queries, columns});
  check.floating(name, tensor);
  return view_of(tensor);
}

View IndexerCall::per_row(const char* name, const Tensor& tensor) const {
  check.shape(name, tensor, "[B,Sq]", {batch, queries});
  check.floating(name, tensor);
  return view_of(tensor);
}

Tensor IndexerCall::new_result(c10::SymIntArrayRef sizes) const {
  return new_output(q_, sizes, accumulator_of(q_));
}

GradientTensors IndexerCall::new_gradients() {
  return new_gradients(q_.scalar_type(), k_.scalar_type(), w_.scalar_type());
}

GradientTensors IndexerCall::new_gradients(at::ScalarType dq, at::ScalarType dk,
                                           at::ScalarType dw) {
  GradientTensors gradients{new_output(q_, q_.sym_sizes(), dq), new_output(k_, k_.sym_sizes(), dk),
                            new_output(w_, w_.sym_sizes(), dw)};
  params.dq = view_of(std::get<0>(gradients));
  params.dk = view_of(std::get<1>(gradients));
  params.dw = view_of(std::get<2>(gradients));
  return gradients;
}

GradientTensors IndexerCall::launch_for_gradients(const IndexerJob& job, GroupName head_group) {
  GradientTensors gradients = new_gradients();
  launch(job, head_group);
  return gradients;
}

void IndexerCall::launch(const IndexerJob& job, GroupName head_group) {
  if (q_.is_meta()) return;
  check.that(!mask.page_table || std::holds_alternative<TopkJob>(job), "it takes no page_table");
  params.deterministic = at::globalContext().deterministicAlgorithms();
  check.addressable({params.batch, std::max({params.queries, params.keys, columns.expect_int()}),
                     std::max(params.heads, params.teacher.heads),
                     std::max(params.dim, params.teacher.dim), params.teacher.pool_size});
  if (!head_group) return Backend(q_)->indexer(params, job);

  struct Sharing {
    Group group;
    at::Device device;
  };
  const Sharing sharing{Group(check, "head_group", head_group), q_.device()};
  const auto all_reduce = [](const void* context, void* data, int64_t count, int value_bytes,
                             ReduceOp op) {
    const auto& [group, device] = *static_cast<const Sharing*>(context);
    const auto options = at::device(device).dtype(value_bytes == 8 ? at::kDouble : at::kFloat);
    group.start_all_reduce(at::from_blob(data, {count}, options), op)();
  };
  if (sharing.group.size() > 1) {
    params.teacher.group = {all_reduce, &sharing};
    params.deterministic = true;  // or the replicas of the indexer would drift apart
  }
  Backend(q_)->indexer(params, job);
}

}  // namespace fulmen
