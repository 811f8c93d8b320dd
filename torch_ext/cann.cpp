// dense_lightning_indexer_kl_loss_grad: CANN's layouts and options, turned into key ranges.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "torch_ext/dispatch.h"
#include "torch_ext/documents.h"
#include "torch_ext/given_lse.h"

namespace fulmen {
namespace {

constexpr const char* kCannOp = "dense_lightning_indexer_kl_loss_grad";
constexpr int64_t kMaxRatio = std::numeric_limits<int32_t>::max();

// Where the sequences of one side begin and how long they are, one value each.
struct Sequences {
  Tensor start, length;
};

Sequences find_sequences(const Checker& check, const char* name, const OptionalTensor& cu_seqlens,
                         const OptionalTensor& seqused, const Tensor& like, int64_t total) {
  Sequences found;
  if (cu_seqlens) {
    const Tensor offsets = document_offsets(check, name, *cu_seqlens, total);
    const int64_t first = offsets.is_cpu() ? offsets[0].item<int64_t>() : 0;
    check.that(first == 0, name, " should start at 0, got ", first);
    found = {offsets.slice(0, 0, -1), offsets.diff()};
  } else {
    const auto options = like.options().dtype(at::kLong);
    found = {at::zeros({like.size(0)}, options), at::full({like.size(0)}, total, options)};
  }
  if (seqused) found.length = found.length.minimum(seqused->clamp_min(0));
  return found;
}

// `target` is [B,Sq,columns], with B = 1 for packed sequences. Returns int64 [B,Sq,2].
Tensor ranges_kernel(const Tensor& target, SymInt keys, const OptionalTensor& cu_seqlens_q,
                     const OptionalTensor& cu_seqlens_k, const OptionalTensor& seqused_q,
                     const OptionalTensor& seqused_k, const OptionalTensor& cmp_residual_k,
                     int64_t mask_mode, int64_t cmp_ratio) {
  const Checker check(kCannOp, "attn_softmax_l1_norm", target);
  check.shape("attn_softmax_l1_norm", target, "[B,S1,S2]", {kAny, kAny, kAny});
  check.that(mask_mode == 0 || mask_mode == 3, "mask_mode should be 0 or 3, got ", mask_mode);
  check.that(cmp_ratio >= 1 && cmp_ratio <= kMaxRatio, "cmp_ratio should lie in [1, 2^31), got ",
             cmp_ratio);
  check.that(cu_seqlens_q.has_value() == cu_seqlens_k.has_value(),
             "cu_seqlens_q and cu_seqlens_k should be given together, got one");
  SymInt count = target.sym_size(0);
  if (cu_seqlens_q) {
    check.shape("attn_softmax_l1_norm", target, "[1,T1,max S2]", {1, kAny, kAny});
    check_cu_seqlens(check, "cu_seqlens_q", *cu_seqlens_q);
    check.shape("cu_seqlens_k", *cu_seqlens_k, "[B+1]", {cu_seqlens_q->sym_size(0)});
    check.integer("cu_seqlens_k", *cu_seqlens_k);
    count = cu_seqlens_q->sym_size(0) - 1;
  }
  for (const auto& [name, tensor] : {std::pair{"seqused_q", &seqused_q},
                                     {"seqused_k", &seqused_k},
                                     {"cmp_residual_k", &cmp_residual_k}}) {
    if (!*tensor) continue;
    check.shape(name, **tensor, "[B]", {count});
    check.integer(name, **tensor);
  }
  const auto options = target.options().dtype(at::kLong);
  const std::vector<SymInt> shape{target.sym_size(0), target.sym_size(1), 2};
  if (target.is_meta() || count == 0) return at::zeros_symint(shape, options);

  const int64_t queries = target.size(1);
  const Sequences q =
      find_sequences(check, "cu_seqlens_q", cu_seqlens_q, seqused_q, target, queries);
  const Sequences k =
      find_sequences(check, "cu_seqlens_k", cu_seqlens_k, seqused_k, target, keys.expect_int());
  const int64_t longest = target.is_cpu() ? k.length.max().item<int64_t>() : 0;
  check.that(longest <= target.size(2), "attn_softmax_l1_norm should have a column for each of ",
             longest, " keys, got ", target.size(2));

  const Tensor row = at::arange(queries, options).unsqueeze(0);
  const Tensor sequence = cu_seqlens_q
                              ? (at::searchsorted(q.start, row, false, true) - 1).clamp_min(0)
                              : at::arange(target.size(0), options).unsqueeze(1);
  const Tensor i = row - q.start.take(sequence);
  const Tensor lq = q.length.take(sequence), lk = k.length.take(sequence);
  Tensor visible = lk;
  if (mask_mode == 3) {
    // (Lk · r + x) // r is Lk + x // r, which cannot overflow once x is bounded.
    Tensor ahead = i + 1 - lq;
    constexpr int64_t kBound = int64_t{1} << 62;
    if (cmp_residual_k)
      ahead += cmp_residual_k->to(at::kLong).clamp(-kBound, kBound).take(sequence);
    visible = (lk + ahead.div(cmp_ratio, "floor").clamp_max(0)).clamp_min(0);
  }
  const Tensor start = k.start.take(sequence).expand_as(i);
  return at::stack({start, start + at::where(i.ge(0) & i.lt(lq), visible, 0)}, 2);
}

void check_layout(const Checker& check, bool packed, const Tensor& q, const Tensor& k,
                  const Tensor& w, const Tensor& target, const Tensor& lse) {
  if (packed) {
    check.shape("q", q, "[T1,H,D]", {kAny, kAny, kAny});
    const SymInt rows = q.sym_size(0);
    check.shape("k", k, "[T2,1,D]", {kAny, 1, q.sym_size(2)});
    check.shape("w", w, "[T1,H]", {rows, q.sym_size(1)});
    check.shape("attn_softmax_l1_norm", target, "[T1,1,max S2]", {rows, 1, kAny});
    check.shape("softmax_lse", lse, "[1,T1]", {1, rows});
  } else {
    check.shape("q", q, "[B,S1,H,D]", {kAny, kAny, kAny, kAny});
    const SymInt batch = q.sym_size(0), rows = q.sym_size(1);
    check.shape("k", k, "[B,S2,1,D]", {batch, kAny, 1, q.sym_size(3)});
    check.shape("w", w, "[B,S1,H]", {batch, rows, q.sym_size(2)});
    check.shape("attn_softmax_l1_norm", target, "[B,S1,1,S2]", {batch, rows, 1, k.sym_size(1)});
    check.shape("softmax_lse", lse, "[B,1,S1]", {batch, 1, rows});
  }
  check.floating("q", q);
  check.dtype("k", k, {q.scalar_type()});
  check.dtype("w", w, {q.scalar_type(), at::kFloat});
  check.floating("attn_softmax_l1_norm", target);
  check.dtype("softmax_lse", lse, {at::kFloat, at::kDouble});
}

GradientsAndSoftmax cann_gradients(const Tensor& q, const Tensor& k, const Tensor& w,
                                   const Tensor& target, const Tensor& softmax_lse,
                                   const OptionalTensor& cu_seqlens_q,
                                   const OptionalTensor& cu_seqlens_k,
                                   const OptionalTensor& seqused_q, const OptionalTensor& seqused_k,
                                   const OptionalTensor& cmp_residual_k,
                                   const OptionalTensor& /*metadata*/, std::string_view layout_q,
                                   std::string_view layout_k, int64_t mask_mode,
                                   int64_t cmp_ratio) {
  const Checker check(kCannOp, "q", q);
  const bool packed = layout_q == "TND";
  check.that(packed || layout_q == "BSND", "layout_q should be 'BSND' or 'TND', got '", layout_q,
             "'");
  check.that(layout_k == layout_q, "layout_k should be layout_q, '", layout_q, "', got '", layout_k,
             "'");
  check.that(cu_seqlens_q.has_value() == packed && cu_seqlens_k.has_value() == packed,
             packed
                 ? "layout 'TND' should come with cu_seqlens_q and cu_seqlens_k, got None"
                 : "cu_seqlens_q and cu_seqlens_k should be None in layout 'BSND', got a tensor");
  const FrontArguments a(kCannOp, q, k, w, {}, false);
  const Tensor lse = autocast_fp32(softmax_lse);
  check_layout(check, packed, a.q, a.k, a.w, target, lse);

  const auto batched = [&](const Tensor& t) { return packed ? t.unsqueeze(0) : t; };
  const auto unbatched = [&](const Tensor& t) { return packed ? t.squeeze(0) : t; };
  const Tensor keys = batched(a.k).squeeze(2), p = batched(target).squeeze(2);
  const Tensor ranges =
      call<ranges_kernel>("fulmen::_cann_key_ranges", p.detach(), keys.sym_size(1), cu_seqlens_q,
                          cu_seqlens_k, seqused_q, seqused_k, cmp_residual_k, mask_mode, cmp_ratio);
  const auto [dq, dk, dw, softmax] =
      Masked<given_lse_kernel>::call("fulmen::_kl_gradients", batched(a.q), keys, batched(a.w),
                                     {{}, ranges}, p, batched(lse).squeeze(1), true, true);
  return {unbatched(dq), unbatched(dk.unsqueeze(2)), unbatched(dw),
          unbatched(softmax.unsqueeze(2))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<cann_gradients>(
      library,
      "dense_lightning_indexer_kl_loss_grad(Tensor q, Tensor k, Tensor w, "
      "Tensor attn_softmax_l1_norm, Tensor softmax_lse, *, Tensor? cu_seqlens_q=None, "
      "Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, Tensor? seqused_k=None, "
      "Tensor? cmp_residual_k=None, Tensor? metadata=None, str layout_q='BSND', "
      "str layout_k='BSND', int mask_mode=0, int cmp_ratio=1) -> (Tensor, Tensor, Tensor, Tensor)");
  define_composite<ranges_kernel>(
      library,
      "_cann_key_ranges(Tensor target, SymInt keys, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
      "Tensor? seqused_q, Tensor? seqused_k, Tensor? cmp_residual_k, int mask_mode, "
      "int cmp_ratio) -> Tensor");
}

}  // namespace fulmen
