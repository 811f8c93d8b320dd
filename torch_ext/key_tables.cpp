// The operators under key_ranges and block_keys, whose Python functions check the options, and the
// one that samples a sparse layer's tail.
#include "torch_ext/key_tables.h"

#include "torch_ext/backends.h"
#include "torch_ext/documents.h"

namespace fulmen {
namespace {

int64_t checked_size(const Checker& check, const char* name, const SymInt& size, int64_t lowest) {
  const int64_t value = size.expect_int();
  check.that(value >= lowest && value <= INT32_MAX, name, " should lie in [", lowest,
             ", 2^31), got ", value);
  return value;
}

// Where it is free to look, keys that the queries produce beyond `p.keys` are an error.
void check_produced_keys(const Checker& check, const KeyRangeParams& p) {
  for (int64_t i = 0, total = 0; i < p.documents; ++i) {
    total += p.keys_for({p.cu_seqlens_q.row().integer(i), p.cu_seqlens_q.row().integer(i + 1)});
    check.that(total <= p.keys, "cu_seqlens_k (derived from cu_seqlens_q) should lie in [0, ",
               p.keys, "], got ", total, " at position ", i + 1);
  }
}

// `like` gives the device. With `are_positions` either way, it holds the tokens' ids, [B,Sq].
Tensor key_ranges_kernel(const Tensor& like, std::optional<bool> are_positions, SymInt queries,
                         std::optional<SymInt> keys, bool causal, std::optional<SymInt> window,
                         SymInt ratio, std::optional<SymInt> offset, const OptionalTensor& offsets,
                         const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k) {
  const Checker check("key_ranges", "the result", like);
  if (are_positions.has_value()) {
    check.shape("the ids", like, "[B,S]", {kAny, queries});
    check.integer("the ids", like);
    check.that(!cu_seqlens_q && !keys && !offsets, "the ids should come alone");
  }
  if (cu_seqlens_q) check_cu_seqlens(check, "cu_seqlens_q", *cu_seqlens_q);
  const SymInt documents = cu_seqlens_q ? cu_seqlens_q->sym_size(0) - 1 : 1;
  if (cu_seqlens_k) {
    check.that(cu_seqlens_q.has_value(), "cu_seqlens_k should come with cu_seqlens_q, got None");
    check.that(cu_seqlens_k->dim() == 1 && same(cu_seqlens_k->sym_size(0), documents + 1),
               "cu_seqlens_k should have cu_seqlens_q's shape, ", cu_seqlens_q->sym_sizes(),
               ", got ", cu_seqlens_k->sym_sizes());
    check.integer("cu_seqlens_k", *cu_seqlens_k);
  }
  if (offsets) {
    check.shape("query_offset", *offsets, "[documents]", {documents});
    check.integer("query_offset", *offsets);
  }
  const SymInt batch = are_positions.has_value() ? like.sym_size(0) : 1;
  if (like.is_meta()) return new_key_ranges(like, batch, queries, {});

  KeyRangeParams p{.causal = causal, .ratio = checked_size(check, "compress_ratio", ratio, 1)};
  const int64_t rows = checked_size(check, "seqlen_q", queries, 0);
  if (keys) p.keys = checked_size(check, "seqlen_k", *keys, 0);
  if (window) p.window = checked_size(check, "window", *window, 0);
  if (are_positions.has_value()) p.ids = view_of(like), p.ids_are_positions = *are_positions;
  p.offset = offset.value_or(0).expect_int(), p.offsets = view_of(offsets);
  p.ends_align = !offset && !offsets && p.ratio == 1;
  OptionalTensor q_offsets, k_offsets;
  if (cu_seqlens_q) q_offsets = document_offsets(check, "cu_seqlens_q", *cu_seqlens_q, rows);
  if (cu_seqlens_k) {
    k_offsets = document_offsets(check, "cu_seqlens_k", *cu_seqlens_k, keys ? p.keys : INT32_MAX);
  }
  p.cu_seqlens_q = view_of(q_offsets), p.cu_seqlens_k = view_of(k_offsets);
  p.documents = cu_seqlens_q ? documents.expect_int() : 0;
  if (keys && !cu_seqlens_k && like.is_cpu()) check_produced_keys(check, p);
  return new_key_ranges(like, batch, queries, p);
}

Tensor block_keys_kernel(const Tensor& blocks, const OptionalTensor& key_range, bool causal,
                         int64_t block_size, const OptionalTensor& block_start, SymInt keys) {
  const Checker check("block_keys", "blocks", blocks);
  check.shape("blocks", blocks, "[B,Sq,K]", {kAny, kAny, kAny});
  if (!blocks.is_meta()) checked_size(check, "seqlen_k", keys, 0);
  MaskArguments mask{blocks, key_range, causal, block_size, block_start};
  BlockKeyParams p{mask.checked(check, blocks, keys)};
  Tensor listed =
      new_output(blocks, {blocks.sym_size(0), blocks.sym_size(1), mask.slots()}, at::kInt);
  if (blocks.is_meta() || listed.numel() == 0) return listed;
  p.listed = listed.data_ptr<int32_t>();
  Backend(blocks)->block_keys(p);
  return listed;
}

Tensor block_keys(const Tensor& blocks, int64_t block_size, SymInt keys,
                  const OptionalTensor& key_range, bool causal, const OptionalTensor& block_start) {
  return listed_keys({blocks, key_range, causal, block_size, block_start}, keys);
}

}  // namespace

std::tuple<Tensor, Tensor> tail_keys(const Tensor& selected, const OptionalTensor& key_range,
                                     int64_t block_size, const OptionalTensor& block_start,
                                     SymInt keys, int64_t size, int64_t seed) {
  const Checker check("_tail_keys", "selected", selected);
  check.shape("selected", selected, "[B,Sq,K]", {kAny, kAny, kAny});
  check.that(size >= 1 && size <= kSpareSlots, "size should lie in [1, ", kSpareSlots, "], got ",
             size);
  if (!selected.is_meta()) checked_size(check, "keys", keys, 0);
  MaskArguments mask{selected, key_range, !key_range, block_size, block_start};
  TailKeyParams p{mask.checked(check, selected, keys), size, static_cast<uint32_t>(seed)};
  const SymInt batch = selected.sym_size(0), queries = selected.sym_size(1);
  const Tensor listed = new_output(selected, {batch, queries, size}, at::kInt);
  const Tensor log_weight = new_output(selected, {batch, 1, queries}, at::kFloat);
  if (selected.is_meta() || listed.numel() == 0) return {listed, log_weight};
  p.listed = listed.data_ptr<int32_t>(), p.log_weight = log_weight.data_ptr<float>();
  Backend(selected)->tail_keys(p);
  return {listed, log_weight};
}

Tensor new_key_ranges(const Tensor& like, const SymInt& batch, const SymInt& queries,
                      KeyRangeParams p) {
  Tensor ranges = new_output(like, {batch, queries, 2}, at::kInt);
  if (like.is_meta() || ranges.numel() == 0) return ranges;
  if (p.cu_seqlens_q && p.documents == 0) return ranges.zero_();
  p.batch = ranges.size(0), p.queries = ranges.size(1), p.ranges = view_of(ranges);
  Backend(like)->key_ranges(p);
  return ranges;
}

Tensor listed_keys(const MaskArguments& mask, const SymInt& keys) {
  const OptionalTensor range = mask.seqused_k ? mask.ranges(*mask.indices, keys) : mask.key_range;
  return call<block_keys_kernel>("fulmen::_listed_keys", *mask.indices, range,
                                 mask.causal && !range, mask.block_size, mask.block_start, keys);
}

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_kernel<key_ranges_kernel>(
      library,
      "_key_ranges(Tensor like, bool? are_positions, SymInt queries, SymInt? keys, bool causal, "
      "SymInt? window, SymInt ratio, SymInt? offset, Tensor? offsets, Tensor? cu_seqlens_q, "
      "Tensor? cu_seqlens_k) -> Tensor");
  define_kernel<tail_keys>(library,
                           "_tail_keys(Tensor selected, Tensor? key_range, int block_size, Tensor? "
                           "block_start, SymInt keys, int size, int seed) -> (Tensor, Tensor)");
  define_front<block_keys>(library,
                           "_block_keys(Tensor blocks, int block_size, SymInt keys, "
                           "Tensor? key_range, bool causal, Tensor? block_start) -> Tensor");
  define_kernel<block_keys_kernel>(
      library,
      "_listed_keys(Tensor indices, Tensor? key_range, bool causal, int block_size, "
      "Tensor? block_start, SymInt keys) -> Tensor");
}

}  // namespace fulmen
