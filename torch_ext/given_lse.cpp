#include "torch_ext/given_lse.h"

#include "torch_ext/key_tables.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "csrc/cpu/interrupt.h"

namespace fulmen {
namespace {

struct GivenLseCall : IndexerCall {
  GivenLseCall(const Tensor& q, const Tensor& k, const Tensor& w, const MaskArguments& mask,
               const Tensor& target, const Tensor& lse, bool from_start, bool relu)
      : IndexerCall("_kl_gradients", q, k, w, mask, relu) {
    check.that(!from_start || !mask.indices, "from_start should come without indices");
    check.that(!mask.page_table, "it takes no page_table");
    job.from_start = from_start;
    if (job.from_start && target.dim() == 3) columns = target.sym_size(2);
    job.target = per_pair("target", target);
    job.lse = per_row("lse", lse);
    if (q.is_meta()) return;
    job.columns = target.size(2);
    if (from_start) params.longest_range = job.columns;
    check.that(mask.key_range || !from_start, "from_start should come with a key_range");
  }

  GivenLseJob job;
};

// The operator's arguments, or the gradients in them, for some rows of one batch entry. k is
// [keys,D], or [rows,slots,D] where each row has its own.
struct Arguments {
  Tensor q, k, w, target, lse;
};

// `bar` holds the gradients in the results dq, dk, dw and (as `target`) the softmax.
//
// The results' inner product with theirs is Σ dI · change + Σ y · bar.target, where `change` is
// the derivative of I along (bar.q, bar.k, bar.w) and dI = y · Σp - p. This differentiates that.
Arguments backward_of_rows(const Arguments& x, const Arguments& bar, const Tensor& seen,
                           bool relu) {
  const auto finite = [](const Tensor& t) { return t.nan_to_num(0, 0, 0); };
  const auto where_seen = [&](const Tensor& t) { return at::where(seen, t, 0); };
  const Tensor w = x.w.unsqueeze(2);

  const Tensor products = x.q.matmul(x.k.mT());  // [rows, H, keys]
  const Tensor active = relu ? products.le(0).logical_not() & seen.unsqueeze(1) : seen.unsqueeze(1);
  const auto where_active = [&](const Tensor& t) { return at::where(active, t, 0); };
  const Tensor terms = where_active(products);
  const Tensor y = where_seen(((w * terms).sum(1) - x.lse.unsqueeze(1)).exp());
  const Tensor p = where_seen(x.target), mass = p.sum(1, true);
  const Tensor d_scores = where_seen(y * mass - p).unsqueeze(1);

  const Tensor term_change = where_active(bar.q.matmul(x.k.mT()) + x.q.matmul(bar.k.mT()));
  const Tensor change = where_seen((w * term_change + bar.w.unsqueeze(2) * terms).sum(1));
  const Tensor bar_scores = where_seen(y * (change * mass + bar.target)).unsqueeze(1);
  const Tensor bar_products = where_active(d_scores * bar.w.unsqueeze(2) + bar_scores * w);
  const Tensor d_products = where_active(d_scores * w);

  const auto per_key = [&](const Tensor& weights, const Tensor& heads) {
    return x.k.dim() == 3 ? weights.mT().matmul(heads)
                          : weights.flatten(0, 1).t().mm(heads.flatten(0, 1));
  };
  // A value that is not finite reaches its own rows through y, and must not reach the others.
  return {bar_products.matmul(finite(x.k)) + d_products.matmul(finite(bar.k)),
          per_key(bar_products, finite(x.q)) + per_key(d_products, finite(bar.q)),
          (d_scores * term_change + bar_scores * terms).sum(2),
          where_seen((change * y).sum(1, true) - change), -bar_scores.sum({1, 2})};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> given_lse_backward(
    const Tensor& q, const Tensor& k, const Tensor& w, const MaskArguments& mask,
    const Tensor& target, const Tensor& lse, bool from_start, const Tensor& grad_dq,
    const Tensor& grad_dk, const Tensor& grad_dw, const Tensor& grad_softmax, bool relu) {
  const GivenLseCall call(q, k, w, mask, target, lse, from_start, relu);
  call.per_pair("grad_softmax", grad_softmax);
  call.check.shape("grad_dq", grad_dq, "[B,Sq,H,D]",
                   {call.batch, call.queries, q.sym_size(2), q.sym_size(3)});
  call.check.shape("grad_dk", grad_dk, "[B,Sk,D]", {call.batch, call.keys, q.sym_size(3)});
  call.check.shape("grad_dw", grad_dw, "[B,Sq,H]", {call.batch, call.queries, q.sym_size(2)});
  call.check.floating("grad_dq", grad_dq);
  call.check.floating("grad_dk", grad_dk);
  call.check.floating("grad_dw", grad_dw);
  const auto zeros_like = [](const Tensor& t) {
    return at::zeros_symint(t.sym_sizes(), t.options());
  };
  const Arguments out{zeros_like(q), zeros_like(k), zeros_like(w), zeros_like(target),
                      zeros_like(lse)};
  const auto results = std::make_tuple(out.q, out.k, out.w, out.target, out.lse);
  if (q.is_meta() || target.numel() == 0 || k.size(1) == 0) return results;

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = accumulator_of(q);
  const int64_t queries = q.size(1), keys = k.size(1), columns = target.size(2);
  const int64_t block_elements = q.is_cpu() ? 1 << 21 : 1 << 25;
  // Short documents in a long pack gather their own keys, instead of masking all the others.
  const int64_t gathered = columns * (q.size(2) + q.size(3)), masked = keys * q.size(2);
  const bool packed = call.job.from_start && gathered < masked;
  const bool listed = call.mask.indices || packed;
  const int64_t row_elements = listed ? gathered : masked;
  const int64_t step = clamp(block_elements / std::max<int64_t>(row_elements, 1), 1, queries);
  Tensor chosen = mask.indices ? listed_keys(mask, keys).to(at::kLong) : mask.ranges(q, keys);
  const Tensor key = at::arange(listed ? columns : keys, chosen.options());
  if (packed) {
    const Tensor own = chosen.narrow(2, 0, 1).clamp(0, keys) + key;
    chosen = at::where(own.lt(chosen.narrow(2, 1, 1)), own, -1);
  }
  for (int64_t b = 0; b < q.size(0); ++b) {
    const Tensor wide_k = k[b].to(wide), wide_grad_dk = grad_dk[b].to(wide);
    Tensor key_sums = at::zeros(wide_k.sizes(), wide_k.options());
    for (int64_t first = 0; first < queries; first += step) {
      cpu::check_interrupt();
      const auto rows = [&](const Tensor& t) { return t[b].slice(0, first, first + step); };
      const auto wide_rows = [&](const Tensor& t) { return rows(t).to(wide); };
      const Tensor safe = rows(chosen).clamp(0, listed ? keys - 1 : keys);
      const Tensor start = safe.narrow(1, 0, 1);
      const Tensor column = key - start * static_cast<int64_t>(call.job.from_start && !packed);
      const Tensor seen = listed
                              ? safe.eq(rows(chosen))
                              : key.ge(start) & key.lt(safe.narrow(1, 1, 1)) & column.lt(columns);
      const Tensor index = column.clamp(0, columns - 1);
      const auto by_key = [&](const Tensor& t) { return wide_rows(t).gather(1, index); };
      const auto own_keys = [&](const Tensor& t) {
        return listed ? t.index_select(0, safe.flatten()).unflatten(0, safe.sizes()) : t;
      };

      const Arguments grads = backward_of_rows(
          {wide_rows(q), own_keys(wide_k), wide_rows(w), by_key(target), wide_rows(lse)},
          {wide_rows(grad_dq),
           own_keys(wide_grad_dk),
           wide_rows(grad_dw),
           by_key(grad_softmax),
           {}},
          seen, relu);
      rows(out.q).copy_(grads.q);
      listed ? key_sums.index_add_(0, safe.flatten(), grads.k.flatten(0, 1))
             : key_sums.add_(grads.k);
      rows(out.w).copy_(grads.w);
      // Keys that share a clamped column are unseen and add 0, so their order does not matter.
      rows(out.target).scatter_add_(1, index, grads.target.to(target.scalar_type()));
      rows(out.lse).copy_(grads.lse);
    }
    out.k[b].copy_(key_sums);
  }
  return results;
}

}  // namespace

GradientsAndSoftmax given_lse_kernel(const Tensor& q, const Tensor& k, const Tensor& w,
                                     const MaskArguments& mask, const Tensor& target,
                                     const Tensor& lse, bool from_start, bool relu) {
  GivenLseCall call(q, k, w, mask, target, lse, from_start, relu);
  const GradientTensors gradients = call.new_gradients();
  const Tensor softmax = call.new_result(target.sym_sizes());
  call.job.softmax = view_of(softmax);
  call.launch(call.job);
  return std::tuple_cat(gradients, std::make_tuple(softmax));
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_masked<given_lse_kernel>(
      library,
      "_kl_gradients(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, bool "
      "causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, Tensor target, Tensor lse, bool from_start, bool relu) -> (Tensor, Tensor, "
      "Tensor, Tensor)");
  define_composite<&Masked<given_lse_backward>::flat>(
      library,
      "_kl_gradients_backward(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, "
      "bool causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, "
      "Tensor? cu_seqlens_q, Tensor target, Tensor lse, bool from_start, Tensor grad_dq, Tensor "
      "grad_dk, Tensor grad_dw, Tensor grad_softmax, bool relu) -> (Tensor, Tensor, Tensor, "
      "Tensor, Tensor)");
}

}  // namespace fulmen
