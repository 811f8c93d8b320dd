// indexer_kl_loss and indexer_kl_loss_from_target.
//
// A reduced loss computes its gradients in the forward pass, so the teacher runs once and the
// backward pass only scales them. Otherwise the backward operator runs the stages again.
#include <c10/core/GradMode.h>

#include "torch_ext/backends.h"
#include "torch_ext/indexer_call.h"

namespace fulmen {
namespace {

using LossAndSaved = std::tuple<Tensor, Tensor, Tensor, Tensor>;

LossJob loss_job(const IndexerCall& call, View target, std::string_view reduction,
                 const OptionalTensor& row_weight) {
  call.check.that(reduction == "mean" || reduction == "sum" || reduction == "none",
                  "reduction should be 'mean', 'sum' or 'none', got '", reduction, "'");
  LossJob job{target, reduction == "none"   ? Reduction::kNone
                      : reduction == "mean" ? Reduction::kMean
                                            : Reduction::kSum};
  if (row_weight) job.row_weight = call.per_row("row_weight", *row_weight);
  return job;
}

LossAndSaved run_forward(IndexerCall& call, LossJob job, const Tensor& q, bool save_gradients,
                         GroupName head_group = {}) {
  const at::ScalarType wide = accumulator_of(q);
  Tensor loss = job.reduction == Reduction::kNone ? call.new_result({call.batch, call.queries})
                                                  : call.new_result({});
  job.loss = view_of(loss);
  // In fp16 they would underflow before the loss scale arrives. bf16 has fp32's range, which lets
  // dq, by far the largest, stay narrow.
  const GradientTensors saved =
      save_gradients
          ? call.new_gradients(q.scalar_type() == at::kBFloat16 ? at::kBFloat16 : wide, wide, wide)
          : GradientTensors{call.new_result({0}), call.new_result({0}), call.new_result({0})};
  call.launch(job, head_group);
  return std::tuple_cat(std::make_tuple(loss), saved);
}

GradientTensors run_backward(IndexerCall& call, LossJob job, const Tensor& grad,
                             GroupName head_group = {}) {
  const bool reduced = job.reduction != Reduction::kNone;
  if (reduced) call.check.shape("grad", grad, "[]", {});
  const Tensor rows = reduced ? grad.expand_symint({call.batch, call.queries}) : grad;
  job.grad_loss = call.per_row("grad", rows);
  return call.launch_for_gradients(job, head_group);
}

// The sharded twins of these two take a group's name as one more argument. They are operators of
// their own because the compiler must treat a collective as a side effect.
template <class... Name>
LossAndSaved loss_kernel(const Tensor& q, const Tensor& k, const Tensor& w,
                         const MaskArguments& mask, const Tensor& attn_q, const Tensor& attn_k,
                         const OptionalTensor& attn_lse, double attn_scale,
                         std::string_view reduction, const OptionalTensor& row_weight,
                         Name... head_group, bool save_gradients, bool relu, MaxKeys max_keys,
                         int64_t pool_size, std::string_view pool) {
  IndexerCall call("indexer_kl_loss", q, k, w, mask, relu);
  call.set_max_keys(max_keys);
  call.set_teacher(attn_q, attn_k, attn_lse, attn_scale, pool_size, pool);
  return run_forward(call, loss_job(call, {}, reduction, row_weight), q, save_gradients,
                     head_group...);
}

template <class... Name>
GradientTensors loss_backward(const Tensor& q, const Tensor& k, const Tensor& w,
                              const MaskArguments& mask, const Tensor& attn_q, const Tensor& attn_k,
                              const OptionalTensor& attn_lse, double attn_scale,
                              std::string_view reduction, const OptionalTensor& row_weight,
                              Name... head_group, const Tensor& grad, bool relu, MaxKeys max_keys,
                              int64_t pool_size, std::string_view pool) {
  IndexerCall call("indexer_kl_loss", q, k, w, mask, relu);
  call.set_max_keys(max_keys);
  call.set_teacher(attn_q, attn_k, attn_lse, attn_scale, pool_size, pool);
  return run_backward(call, loss_job(call, {}, reduction, row_weight), grad, head_group...);
}

constexpr auto kLoss = &loss_kernel<>;
constexpr auto kLossBackward = &loss_backward<>;
constexpr auto kShardedLoss = &loss_kernel<std::string_view>;
constexpr auto kShardedLossBackward = &loss_backward<std::string_view>;

LossAndSaved target_loss_kernel(const Tensor& q, const Tensor& k, const Tensor& w,
                                const MaskArguments& mask, const Tensor& target,
                                std::string_view reduction, const OptionalTensor& row_weight,
                                bool save_gradients, bool relu) {
  IndexerCall call("indexer_kl_loss_from_target", q, k, w, mask, relu);
  const LossJob job = loss_job(call, call.per_pair("target", target), reduction, row_weight);
  return run_forward(call, job, q, save_gradients);
}

GradientTensors target_loss_backward(const Tensor& q, const Tensor& k, const Tensor& w,
                                     const MaskArguments& mask, const Tensor& target,
                                     std::string_view reduction, const OptionalTensor& row_weight,
                                     const Tensor& grad, bool relu) {
  IndexerCall call("indexer_kl_loss_from_target", q, k, w, mask, relu);
  const LossJob job = loss_job(call, call.per_pair("target", target), reduction, row_weight);
  return run_backward(call, job, grad);
}

// q, k and w give the dtypes, and tell autograd that the result depends on them: a second
// derivative then reaches this operator instead of seeing constants.
GradientTensors scale_saved(const Tensor& q, const Tensor& k, const Tensor& w, const Tensor& dq,
                            const Tensor& dk, const Tensor& dw, const Tensor& grad) {
  const Checker check("_scale_saved_gradients", "q", q);
  check.shape("grad", grad, "[]", {});
  check.floating("grad", grad);
  const auto scale = [&](const char* input_name, const Tensor& input, const char* name,
                         const Tensor& saved) {
    check.floating(input_name, input);
    check.floating(name, saved);
    check.that(saved.sym_numel().sym_eq(input.sym_numel()), name, " should have shape ",
               input.sym_sizes(), ", got ", saved.sym_sizes());
    Tensor scaled = new_output_like(input);
    if (scaled.is_meta()) return scaled;
    const Tensor flat = saved.reshape({-1});
    Backend(q)->scale({view_of(flat), view_of(grad), view_of(scaled.view({-1})), flat.numel()});
    return scaled;
  };
  return {scale("q", q, "dq", dq), scale("k", k, "dk", dk), scale("w", w, "dw", dw)};
}

bool should_save_gradients(const FrontArguments& a, std::string_view reduction) {
  return reduction != "none" && c10::GradMode::is_enabled() &&
         (a.q.requires_grad() || a.k.requires_grad() || a.w.requires_grad());
}

// For an argument that takes no gradient and is never narrowed.
OptionalTensor constant(const OptionalTensor& x) { return x ? autocast_fp32(x->detach()) : x; }

Tensor indexer_kl_loss(const Tensor& q, const Tensor& k, const Tensor& w, const Tensor& attn_q,
                       const Tensor& attn_k, double attn_scale, const OptionalTensor& attn_lse,
                       const OptionalTensor& indices, const OptionalTensor& key_range,
                       std::optional<bool> causal, std::string_view reduction, GroupName head_group,
                       bool relu, MaxKeys max_keys, int64_t pool_size, std::string_view pool,
                       int64_t block_size, const OptionalTensor& block_start,
                       const OptionalTensor& row_weight) {
  // Causal among pools is seldom what is meant, so it is no default.
  Checker("indexer_kl_loss", "q", q)
      .that(pool_size == 1 || indices || key_range || causal.has_value(),
            "with a pool_size, one of indices, key_range and causal should be given");
  const FrontArguments a("indexer_kl_loss", q, k, w,
                         {indices, key_range, false, block_size, block_start}, causal);
  const Tensor teacher_q = autocast_operand(attn_q.detach()),
               teacher_k = autocast_operand(attn_k.detach());
  const OptionalTensor lse = constant(attn_lse), weight = constant(row_weight);
  const bool save = should_save_gradients(a, reduction);
  if (head_group) {
    return std::get<0>(a.call<kShardedLoss>("fulmen::_sharded_kl_loss", teacher_q, teacher_k, lse,
                                            attn_scale, reduction, weight, *head_group, save, relu,
                                            max_keys, pool_size, pool));
  }
  return std::get<0>(a.call<kLoss>("fulmen::_indexer_kl_loss", teacher_q, teacher_k, lse,
                                   attn_scale, reduction, weight, save, relu, max_keys, pool_size,
                                   pool));
}

Tensor indexer_kl_loss_from_target(const Tensor& q, const Tensor& k, const Tensor& w,
                                   const Tensor& target, const OptionalTensor& indices,
                                   const OptionalTensor& key_range, std::optional<bool> causal,
                                   std::string_view reduction, bool relu, int64_t block_size,
                                   const OptionalTensor& block_start,
                                   const OptionalTensor& row_weight) {
  const FrontArguments a("indexer_kl_loss_from_target", q, k, w,
                         {indices, key_range, false, block_size, block_start}, causal);
  return std::get<0>(a.call<target_loss_kernel>("fulmen::_indexer_kl_loss_from_target",
                                                target.detach(), reduction, constant(row_weight),
                                                should_save_gradients(a, reduction), relu));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<indexer_kl_loss>(
      library,
      "indexer_kl_loss(Tensor q, Tensor k, Tensor w, Tensor attn_q, Tensor attn_k, *, float "
      "attn_scale, Tensor? attn_lse=None, Tensor? indices=None, Tensor? key_range=None, bool? "
      "causal=None, str reduction='mean', str? head_group=None, bool relu=True, SymInt? "
      "max_keys=None, int pool_size=1, str pool='sum', int block_size=1, Tensor? block_start=None, "
      "Tensor? row_weight=None) -> Tensor");
  define_masked<kLoss>(
      library,
      "_indexer_kl_loss(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, bool "
      "causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, Tensor attn_q, Tensor attn_k, Tensor? attn_lse, float attn_scale, str "
      "reduction, Tensor? row_weight, bool save_gradients, bool relu, SymInt? max_keys=None, int "
      "pool_size=1, str pool='sum') -> (Tensor, Tensor, Tensor, Tensor)");
  define_masked<kLossBackward>(
      library,
      "_indexer_kl_loss_backward(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, "
      "bool causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, "
      "Tensor? cu_seqlens_q, Tensor attn_q, Tensor attn_k, Tensor? attn_lse, float attn_scale, str "
      "reduction, Tensor? row_weight, Tensor grad, bool relu, SymInt? max_keys=None, int "
      "pool_size=1, str pool='sum') -> (Tensor, Tensor, Tensor)");
  define_masked<kShardedLoss>(
      library,
      "_sharded_kl_loss(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, bool "
      "causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, Tensor attn_q, Tensor attn_k, Tensor? attn_lse, float attn_scale, str "
      "reduction, Tensor? row_weight, str head_group, bool save_gradients, bool relu, SymInt? "
      "max_keys=None, int pool_size=1, str pool='sum') -> (Tensor, Tensor, Tensor, Tensor)");
  define_masked<kShardedLossBackward>(
      library,
      "_sharded_kl_loss_backward(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? key_range, "
      "bool causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, "
      "Tensor? cu_seqlens_q, Tensor attn_q, Tensor attn_k, Tensor? attn_lse, float attn_scale, str "
      "reduction, Tensor? row_weight, str head_group, Tensor grad, bool relu, SymInt? "
      "max_keys=None, int pool_size=1, str pool='sum') -> (Tensor, Tensor, Tensor)");
  define_front<indexer_kl_loss_from_target>(
      library,
      "indexer_kl_loss_from_target(Tensor q, Tensor k, Tensor w, Tensor target, *, Tensor? "
      "indices=None, Tensor? key_range=None, bool? causal=None, str reduction='mean', bool "
      "relu=True, int block_size=1, Tensor? block_start=None, Tensor? row_weight=None) -> Tensor");
  define_masked<target_loss_kernel>(
      library,
      "_indexer_kl_loss_from_target(Tensor q, Tensor k, Tensor w, Tensor? indices, Tensor? "
      "key_range, bool causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? "
      "seqused_k, Tensor? cu_seqlens_q, Tensor target, str reduction, Tensor? row_weight, bool "
      "save_gradients, bool relu) -> (Tensor, Tensor, Tensor, Tensor)");
  define_masked<target_loss_backward>(
      library,
      "_indexer_kl_loss_from_target_backward(Tensor q, Tensor k, Tensor w, Tensor? indices, "
      "Tensor? key_range, bool causal, int block_size, Tensor? block_start, Tensor? page_table, "
      "Tensor? seqused_k, Tensor? cu_seqlens_q, Tensor target, str reduction, Tensor? row_weight, "
      "Tensor grad, bool relu) -> (Tensor, Tensor, Tensor)");
  define_kernel<scale_saved>(library,
                             "_scale_saved_gradients(Tensor q, Tensor k, Tensor w, Tensor dq, "
                             "Tensor dk, Tensor dw, Tensor grad) -> (Tensor, Tensor, Tensor)");
}

}  // namespace fulmen
