// indexer_scores, indexer_lse and indexer_topk: the operators that need no teacher.
#include "torch_ext/indexer_call.h"
#include "torch_ext/seen_keys.h"

namespace fulmen {
namespace {

Tensor scores_kernel(const Tensor& q, const Tensor& k, const Tensor& w, const MaskArguments& mask,
                     bool relu) {
  IndexerCall call("indexer_scores", q, k, w, mask, relu);
  Tensor scores = call.new_result({call.batch, call.queries, call.columns});
  call.launch(ScoresJob{view_of(scores)});
  return scores;
}

GradientTensors scores_backward(const Tensor& q, const Tensor& k, const Tensor& w,
                                const MaskArguments& mask, const Tensor& grad, bool relu) {
  IndexerCall call("indexer_scores", q, k, w, mask, relu);
  return call.launch_for_gradients(ScoresBackwardJob{call.per_pair("grad", grad)});
}

Tensor lse_kernel(const Tensor& q, const Tensor& k, const Tensor& w, const MaskArguments& mask,
                  bool relu) {
  IndexerCall call("indexer_lse", q, k, w, mask, relu);
  Tensor lse = call.new_result({call.batch, call.queries});
  call.launch(LseJob{view_of(lse)});
  return lse;
}

GradientTensors lse_backward(const Tensor& q, const Tensor& k, const Tensor& w,
                             const MaskArguments& mask, const Tensor& grad, bool relu) {
  IndexerCall call("indexer_lse", q, k, w, mask, relu);
  return call.launch_for_gradients(LseBackwardJob{call.per_row("grad", grad)});
}

// `casts_keys` says that k is still to be given q's dtype.
Tensor topk_kernel(const Tensor& q, const Tensor& k, const Tensor& w, const MaskArguments& mask,
                   SymInt topk, bool casts_keys, bool relu, MaxKeys max_keys, int64_t keep_first,
                   int64_t keep_last) {
  const Tensor described = casts_keys ? stand_in(k, q.scalar_type()) : k;
  IndexerCall call("indexer_topk", q, described, w, mask, relu);
  call.set_max_keys(max_keys);
  call.check.that(!mask.indices, "it selects among ranges of keys, got indices");
  call.check.that(topk.sym_ge(0), "topk should be at least 0, got ", topk);
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  call.check.that(keep_first >= 0 && keep_last >= 0,
                  "keep_first and keep_last should be at least 0, got ", keep_first, " and ",
                  keep_last);
  call.check.that(topk.sym_ge(std::min(keep_first, kLimit) + std::min(keep_last, kLimit)),
                  "keep_first + keep_last should be at most topk, ", topk, ", got ", keep_first,
                  " + ", keep_last);
  // A symbolic size is checked when the graph runs: a guard here would bound it for export.
  const int64_t keys = call.keys.maybe_as_int().value_or(kLimit);
  call.check.that(keys <= kLimit,
                  "k should have fewer than 2^31 keys, as the result is int32, got ", keys);
  call.check.that(topk.maybe_as_int().value_or(0) <= keys + kSpareSlots, "topk should be at most ",
                  kSpareSlots, " more than the ", call.keys, " keys, got ", topk);
  Tensor selected = new_output(q, {call.batch, call.queries, topk}, at::kInt);
  if (q.is_meta()) return selected;

  const auto launch = [&](IndexerCall& on) {
    // So many keys touch at most topk blocks, wherever they begin, and then all are kept.
    const int64_t slots = selected.size(2);
    on.params.unscored_keys = slots == 0 ? 0 : std::min(slots - 1, kLimit) * mask.block_size + 1;
    on.params.longest_range = call.params.longest_range;
    on.launch(TopkJob{slots, view_of(selected), keep_first, keep_last});
    return selected;
  };
  call.check.that(!casts_keys || !mask.page_table, "a pool of pages is never cast");
  if (!casts_keys) return launch(call);
  const SeenKeys seen(mask, call.params, q);
  const Tensor cast = seen.of(k);
  IndexerCall on_seen("indexer_topk", q, cast, w, seen.mask, relu);
  return launch(on_seen);
}

Tensor indexer_scores(const Tensor& q, const Tensor& k, const Tensor& w,
                      const OptionalTensor& indices, const OptionalTensor& key_range,
                      std::optional<bool> causal, bool relu, int64_t block_size,
                      const OptionalTensor& block_start) {
  const FrontArguments a("indexer_scores", q, k, w,
                         {indices, key_range, false, block_size, block_start}, causal);
  return a.call<scores_kernel>("fulmen::_indexer_scores", relu);
}

Tensor indexer_lse(const Tensor& q, const Tensor& k, const Tensor& w, const OptionalTensor& indices,
                   const OptionalTensor& key_range, std::optional<bool> causal, bool relu,
                   int64_t block_size, const OptionalTensor& block_start) {
  const FrontArguments a("indexer_lse", q, k, w,
                         {indices, key_range, false, block_size, block_start}, causal);
  return a.call<lse_kernel>("fulmen::_indexer_lse", relu);
}

Tensor indexer_topk(const Tensor& q, const Tensor& k, const Tensor& w, SymInt topk,
                    const OptionalTensor& key_range, std::optional<bool> causal, bool relu,
                    MaxKeys max_keys, int64_t block_size, int64_t keep_first, int64_t keep_last,
                    const OptionalTensor& block_start, const OptionalTensor& page_table,
                    const OptionalTensor& seqused_k, const OptionalTensor& cu_seqlens_q) {
  const auto mask = MaskArguments{{},          key_range,  false,     block_size,
                                  block_start, page_table, seqused_k, cu_seqlens_q}
                        .with_causal(Checker("indexer_topk", "q", q), q, k, causal);
  const Tensor queries = q.detach(), keys = k.detach();
  const bool casts_keys = !page_table && may_cast_later(queries, keys);
  return Masked<topk_kernel>::call("fulmen::_indexer_topk", query_for(mask, queries, keys),
                                   casts_keys || page_table ? keys : autocast_operand(keys),
                                   autocast_fp32(w.detach()), mask, topk, casts_keys, relu,
                                   max_keys, keep_first, keep_last);
}

// Scoring the selection again costs little beside choosing it, and gives the scores a gradient.
std::tuple<Tensor, Tensor> indexer_topk_with_scores(
    const Tensor& q, const Tensor& k, const Tensor& w, SymInt topk, const OptionalTensor& key_range,
    std::optional<bool> causal, bool relu, MaxKeys max_keys, int64_t block_size, int64_t keep_first,
    int64_t keep_last, const OptionalTensor& block_start) {
  const Tensor selected = indexer_topk(q, k, w, topk, key_range, causal, relu, max_keys, block_size,
                                       keep_first, keep_last, block_start, {}, {}, {});
  if (!key_range) causal = causal.value_or(true);  // which indices alone would not be
  const Tensor scores =
      indexer_scores(q, k, w, selected, key_range, causal, relu, block_size, block_start);
  if (block_size == 1) return {selected, scores};
  return {selected, scores.unflatten_symint(2, {topk, block_size}).amax(3)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<indexer_scores>(library,
                               "indexer_scores(Tensor q, Tensor k, Tensor w, *, Tensor? "
                               "indices=None, Tensor? key_range=None, bool? causal=None, bool "
                               "relu=True, int block_size=1, Tensor? block_start=None) -> Tensor");
  define_masked<scores_kernel>(
      library,
      "_indexer_scores(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, bool "
      "causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, bool relu) -> Tensor");
  define_masked<scores_backward>(
      library,
      "_indexer_scores_backward(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, "
      "bool causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, "
      "Tensor? cu_seqlens_q, Tensor grad, bool relu) -> (Tensor, Tensor, Tensor)");
  define_front<indexer_lse>(
      library,
      "indexer_lse(Tensor q, Tensor k, Tensor w, *, Tensor? indices=None, Tensor? key_range=None, "
      "bool? causal=None, bool relu=True, int block_size=1, Tensor? block_start=None) -> Tensor");
  define_masked<lse_kernel>(
      library,
      "_indexer_lse(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, bool causal, "
      "int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, bool relu) -> Tensor");
  define_masked<lse_backward>(
      library,
      "_indexer_lse_backward(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, "
      "bool causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, "
      "Tensor? cu_seqlens_q, Tensor grad, bool relu) -> (Tensor, Tensor, Tensor)");
  define_front<indexer_topk>(
      library,
      "indexer_topk(Tensor q, Tensor k, Tensor w, SymInt topk, *, Tensor? key_range=None, bool? "
      "causal=None, bool relu=True, SymInt? max_keys=None, int block_size=1, int keep_first=0, int "
      "keep_last=0, Tensor? block_start=None, Tensor? page_table=None, Tensor? seqused_k=None, "
      "Tensor? cu_seqlens_q=None) -> Tensor");
  define_front<indexer_topk_with_scores>(
      library,
      "indexer_topk_with_scores(Tensor q, Tensor k, Tensor w, SymInt topk, *, Tensor? "
      "key_range=None, bool? causal=None, bool relu=True, SymInt? max_keys=None, int block_size=1, "
      "int keep_first=0, int keep_last=0, Tensor? block_start=None) -> (Tensor, Tensor)");
  define_masked<topk_kernel>(
      library,
      "_indexer_topk(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, bool "
      "causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, SymInt topk, bool casts_keys, bool relu, SymInt? max_keys=None, int "
      "keep_first=0, int keep_last=0) -> Tensor");
}

}  // namespace fulmen
