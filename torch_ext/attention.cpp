// attention and sparse_attention, which differ only in their masks.
#include <ATen/Context.h>

#include <cmath>

#include "torch_ext/backends.h"
#include "torch_ext/dispatch.h"
#include "torch_ext/flash_attention.h"
#include "torch_ext/seen_keys.h"

namespace fulmen {
namespace {

using OutAndLse = std::tuple<Tensor, Tensor>;
// The last is the sink's, in the type of the sums.
using AttentionGradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

class AttentionCall {
 public:
  AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, const MaskArguments& mask,
                const OptionalTensor& sink, double scale)
      : check_(mask.indices ? "sparse_attention" : "attention", "q", q),
        mask_(mask),
        q_(q),
        k_(k),
        v_(v) {
    check_.shape("q", q, "[B,Sq,Ha,Da]", {kAny, kAny, kAny, kAny});
    batch_ = q.sym_size(0), queries_ = q.sym_size(1), heads_ = q.sym_size(2);
    check_.that(mask.indices || !mask.page_table, "a page_table should come with indices");
    const bool paged = mask.page_table.has_value();
    check_.shape("k", k, paged ? "[pages,page_size,Hkv,Da]" : "[B,Sk,Hkv,Da]",
                 {mask.outer_size(q), kAny, kAny, q.sym_size(3)});
    check_.shape("v", v, paged ? "[pages,page_size,Hkv,Dv]" : "[B,Sk,Hkv,Dv]",
                 {k.sym_size(0), k.sym_size(1), k.sym_size(2), kAny});
    const Mask visible = mask_.checked(check_, q, k);
    check_.head_size("q", q.sym_size(3));
    check_.head_size("v", v.sym_size(3));
    check_.floating("q", q);
    check_.dtype("k", k, {q.scalar_type()});
    check_.dtype("v", v, {q.scalar_type()});
    check_.divides("k", k.sym_size(2), "q", heads_);
    check_.that(std::isfinite(scale), "scale should be finite, got ", scale);
    if (sink) {
      check_.shape("sink", *sink, "[Ha]", {heads_});
      check_.floating("sink", *sink);
    }
    const int64_t length =
        std::max(queries_.maybe_as_int(), k.sym_size(1).maybe_as_int()).value_or(0);
    check_.that(mask.indices || length <= 1 << 30,
                "q and k should have at most 2^30 positions, got ", length);
    if (q.is_meta()) return;

    check_.addressable({q.size(0), std::max({q.size(1), visible.keys, visible.slots}), q.size(2),
                        std::max(q.size(3), v.size(3))});
    p_ = {visible,    q.size(2),  k.size(2),  q.size(3),     v.size(3),
          view_of(q), view_of(k), view_of(v), view_of(sink), scale};
    p_.deterministic = at::globalContext().deterministicAlgorithms();
  }

  const Mask& mask() const { return p_; }

  OutAndLse forward() {
    if (!q_.is_meta() && fits_flash_attention(p_, q_)) return flash_attention(p_, q_, k_, v_);
    Tensor out = new_output(q_, {batch_, queries_, heads_, v_.sym_size(3)}, q_.scalar_type());
    Tensor lse = new_output(q_, {batch_, heads_, queries_}, accumulator_of(q_));
    p_.out = view_of(out), p_.lse = view_of(lse);
    if (!q_.is_meta()) Backend(q_)->attention(p_);
    return {out, lse};
  }

  AttentionGradients backward(const Tensor& out, const Tensor& lse, const Tensor& grad_out,
                              const OptionalTensor& grad_lse, bool v_is_k) {
    check_.that(!mask_.page_table, "a page_table is for inference, and has no backward pass");
    if (v_is_k) {
      check_.that(v_.sym_size(3).sym_le(k_.sym_size(3)), "v should be no wider than k, got ",
                  v_.sym_size(3));
      p_.v = p_.k;
    }
    p_.grad_out = like_out("grad_out", grad_out), p_.grad_lse = like_lse("grad_lse", grad_lse);
    p_.out = like_out("out", out), p_.lse = like_lse("lse", lse);
    check_.dtype("lse", lse, {accumulator_of(q_)});
    const auto like = new_output_like;
    const Tensor dsink = new_output(q_, {heads_}, accumulator_of(q_));
    const auto new_dv = [&] {
      return v_is_k ? new_output(v_, {batch_, v_.sym_size(1), v_.sym_size(2), 0}, v_.scalar_type())
                    : like(v_);
    };
    if (q_.is_meta()) return {like(q_), like(k_), new_dv(), dsink};
    if (!grad_lse && fits_flash_attention(p_, q_)) {
      return std::tuple_cat(flash_attention_backward(p_, q_, k_, v_, out, lse, grad_out),
                            std::make_tuple(dsink.zero_()));
    }

    const Tensor dq = like(q_), dk = like(k_), dv = new_dv();
    const Tensor sink_terms = new_output(q_, {batch_, heads_, queries_}, accumulator_of(q_));
    p_.dq = view_of(dq), p_.dk = view_of(dk), p_.dsink = view_of(sink_terms);
    if (!v_is_k) p_.dv = view_of(dv);
    Backend(q_)->attention(p_);
    return {dq, dk, dv, p_.sink ? sink_terms.sum(c10::IntArrayRef{0, 2}) : dsink.zero_()};
  }

 private:
  View like_out(const char* name, const OptionalTensor& x) const {
    if (!x) return {};
    check_.shape(name, *x, "[B,Sq,Ha,Dv]", {batch_, queries_, heads_, v_.sym_size(3)});
    check_.dtype(name, *x, {q_.scalar_type()});
    return view_of(x);
  }

  View like_lse(const char* name, const OptionalTensor& x) const {
    if (!x) return {};
    check_.shape(name, *x, "[B,Ha,Sq]", {batch_, heads_, queries_});
    check_.floating(name, *x);
    return view_of(x);
  }

  const Checker check_;
  MaskArguments mask_;
  const Tensor &q_, &k_, &v_;
  SymInt batch_, queries_, heads_;
  AttentionParams p_;
};

// `v_is_k` says that v is the first channels of k. Then dk takes its gradient too, and dv is empty.
// `casts_keys` says that k and v are still to be given q's dtype.
OutAndLse attention_kernel(const Tensor& q, const Tensor& k, const Tensor& v,
                           const MaskArguments& mask, const OptionalTensor& sink, double scale,
                           bool v_is_k, bool casts_keys) {
  if (!casts_keys) return AttentionCall(q, k, v, mask, sink, scale).forward();
  const Tensor like_k = stand_in(k, q.scalar_type()), like_v = stand_in(v, q.scalar_type());
  AttentionCall checked(q, like_k, like_v, mask, sink, scale);
  if (q.is_meta()) return checked.forward();
  Checker("sparse_attention", "q", q).that(!mask.page_table, "a pool of pages is never cast");
  const SeenKeys seen(mask, checked.mask(), q);
  const Tensor keys = seen.of(k), values = v_is_k ? keys.slice(3, 0, v.size(3)) : seen.of(v);
  return AttentionCall(q, keys, values, seen.mask, sink, scale).forward();
}

AttentionGradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const MaskArguments& mask, const OptionalTensor& sink,
                                      double scale, bool v_is_k, const Tensor& out,
                                      const Tensor& lse, const Tensor& grad_out,
                                      const OptionalTensor& grad_lse) {
  Checker("attention", "q", q).that(!v_is_k || mask.indices, "v_is_k should come with indices");
  return AttentionCall(q, k, v, mask, sink, scale).backward(out, lse, grad_out, grad_lse, v_is_k);
}

OutAndLse attention_front(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                          const MaskArguments& mask, const OptionalTensor& sink, double scale,
                          std::optional<int64_t> value_dim) {
  // A view of k is a tensor of its own to autograd, so only the same tensor may share dk.
  const bool v_is_k = mask.indices && v.is_same(k);
  const bool paged = mask.page_table.has_value();
  check.that(!paged || !(has_derivative(q) || has_derivative(k) || has_derivative(v) ||
                         has_derivative(sink)),
             "a page_table is for inference, so no argument should require a gradient");
  const bool casts_keys = !paged && may_cast_later(q, k, v, sink) && follows_autocast(v);
  const auto cast = [&](const Tensor& t) { return casts_keys || paged ? t : autocast_operand(t); };
  const Tensor keys = cast(k);
  Tensor values = v_is_k ? keys : cast(v);
  if (value_dim) {
    check.shape("v", v, "[B,Sk,Hkv,Dv]", {kAny, kAny, kAny, kAny});
    check.that(v.sym_size(3).sym_ge(*value_dim) & c10::SymBool(*value_dim >= 0),
               "value_dim should lie between 0 and v's ", v.sym_size(3), " channels, got ",
               *value_dim);
    values = values.narrow_symint(3, 0, *value_dim);
  }
  return Masked<attention_kernel>::call("fulmen::_attention", query_for(mask, q, k), keys, values,
                                        mask, sink ? autocast_fp32(*sink) : OptionalTensor(), scale,
                                        v_is_k, casts_keys);
}

OutAndLse sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                           double scale, const OptionalTensor& sink,
                           std::optional<int64_t> value_dim, const OptionalTensor& key_range,
                           std::optional<bool> causal, int64_t block_size,
                           const OptionalTensor& block_start, const OptionalTensor& page_table,
                           const OptionalTensor& seqused_k, const OptionalTensor& cu_seqlens_q) {
  const Checker check("sparse_attention", "q", q);
  const auto mask = MaskArguments{indices,     key_range,  false,     block_size,
                                  block_start, page_table, seqused_k, cu_seqlens_q}
                        .with_causal(check, q, k, causal);
  return attention_front(check, q, k, v, mask, sink, scale, value_dim);
}

OutAndLse attention(const Tensor& q, const Tensor& k, const Tensor& v, double scale,
                    const OptionalTensor& key_range, std::optional<bool> causal,
                    const OptionalTensor& sink, std::optional<int64_t> value_dim,
                    const OptionalTensor& seqused_k) {
  const Checker check("attention", "q", q);
  const auto mask = MaskArguments{.key_range = key_range, .seqused_k = seqused_k}.with_causal(
      check, q, k, causal);
  return attention_front(check, q, k, v, mask, sink, scale, value_dim);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<sparse_attention>(
      library,
      "sparse_attention(Tensor q, Tensor k, Tensor v, Tensor indices, *, float scale, Tensor? "
      "sink=None, int? value_dim=None, Tensor? key_range=None, bool? causal=None, int "
      "block_size=1, Tensor? block_start=None, Tensor? page_table=None, Tensor? seqused_k=None, "
      "Tensor? cu_seqlens_q=None) -> (Tensor, Tensor)");
  define_front<attention>(library,
                          "attention(Tensor q, Tensor k, Tensor v, *, float scale, Tensor? "
                          "key_range=None, bool? causal=None, Tensor? sink=None, int? "
                          "value_dim=None, Tensor? seqused_k=None) -> (Tensor, Tensor)");
  define_masked<attention_kernel>(
      library,
      "_attention(Tensor q, Tensor k, Tensor v, Tensor? indices, Tensor? key_range, bool causal, "
      "int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, Tensor? sink, float scale, bool v_is_k, bool casts_keys) -> (Tensor, Tensor)");
  define_masked<attention_backward>(
      library,
      "_attention_backward(Tensor q, Tensor k, Tensor v, Tensor? indices, Tensor? key_range, bool "
      "causal, int block_size, Tensor? block_start, Tensor? page_table, Tensor? seqused_k, Tensor? "
      "cu_seqlens_q, Tensor? sink, float scale, bool v_is_k, Tensor out, Tensor lse, Tensor "
      "grad_out, Tensor? grad_lse) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace fulmen
