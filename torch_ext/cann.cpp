// dense_lightning_indexer_kl_loss_grad: CANN's layouts and options, turned into key ranges.
#include "torch_ext/dispatch.h"
#include "torch_ext/documents.h"
#include "torch_ext/given_lse.h"
#include "torch_ext/key_tables.h"

namespace fulmen {
namespace {

constexpr const char* kCannOp = "dense_lightning_indexer_kl_loss_grad";
constexpr int64_t kMaxRatio = std::numeric_limits<int32_t>::max();

OptionalTensor sequence_offsets(const Checker& check, const char* name,
                                const OptionalTensor& cu_seqlens, int64_t total) {
  if (!cu_seqlens) return {};
  const Tensor offsets = document_offsets(check, name, *cu_seqlens, total);
  const int64_t first = offsets.is_cpu() ? view_of(offsets).row().integer(0) : 0;
  check.that(first == 0, name, " should start at 0, got ", first);
  return offsets;
}

// `target` is [B,Sq,columns], with B = 1 for packed sequences. Returns int32 [B,Sq,2].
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
  if (target.is_meta()) return new_key_ranges(target, target.sym_size(0), target.sym_size(1), {});

  KeyRangeParams p{.keys = keys.expect_int(), .causal = mask_mode == 3, .ratio = cmp_ratio};
  check.that(p.keys >= 0 && p.keys <= INT32_MAX, "k should have fewer than 2^31 keys, got ",
             p.keys);
  check.that(count.expect_int() <= INT32_MAX, "there should be fewer than 2^31 sequences, got ",
             count);
  const auto q_offsets = sequence_offsets(check, "cu_seqlens_q", cu_seqlens_q, target.size(1));
  const auto k_offsets = sequence_offsets(check, "cu_seqlens_k", cu_seqlens_k, p.keys);
  p.cu_seqlens_q = view_of(q_offsets), p.cu_seqlens_k = view_of(k_offsets);
  p.documents = cu_seqlens_q ? count.expect_int() : 0;
  p.seqused_q = view_of(seqused_q), p.seqused_k = view_of(seqused_k);
  p.offsets = view_of(cmp_residual_k), p.ends_align = true;
  int64_t longest = 0;
  for (int64_t i = 0; i < count && target.is_cpu(); ++i) {
    longest = std::max(longest, p.document(i, {}, 0).keys.size());
  }
  check.that(longest <= target.size(2), "attn_softmax_l1_norm should have a column for each of ",
             longest, " keys, got ", target.size(2));
  return new_key_ranges(target, target.sym_size(0), target.sym_size(1), p);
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
  define_kernel<ranges_kernel>(
      library,
      "_cann_key_ranges(Tensor target, SymInt keys, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
      "Tensor? seqused_q, Tensor? seqused_k, Tensor? cmp_residual_k, int mask_mode, "
      "int cmp_ratio) -> Tensor");
}

}  // namespace fulmen
