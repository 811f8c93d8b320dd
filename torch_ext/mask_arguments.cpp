#include "torch_ext/mask_arguments.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "torch_ext/documents.h"
#include "torch_ext/key_tables.h"

namespace fulmen {
namespace {

Tensor count_to(const SymInt& end, const Tensor& like) {
  return at::arange(end, like.options().dtype(at::kLong));
}

}  // namespace

MaskArguments MaskArguments::with_causal(const Checker& check, const Tensor& q, const Tensor& k,
                                         std::optional<bool> given) const {
  check.that(!key_range || !given.has_value(),
             "only one of key_range and causal should be given, got both");
  const bool has_range = key_range || given.has_value();
  check.that(!indices || block_size == 1 || has_range,
             "with a block_size, key_range or causal should be given, as a query's own block also "
             "holds later keys");
  MaskArguments mask = *this;
  mask.causal = given.value_or(!has_range && !indices);
  if (mask.causal && !has_range && !page_table && q.dim() == 4 && k.dim() >= 3) {
    const SymInt queries = q.sym_size(1), keys = k.sym_size(1);
    check.that(queries.sym_le(keys), "key_range or causal should be given for ", queries,
               " queries on ", keys, " keys, as the causal default would leave the first queries ",
               "without a key");
  }
  return mask;
}

std::optional<SymInt> MaskArguments::outer_size(const Tensor& q) const {
  return page_table ? kAny : std::optional(q.sym_size(0));
}

SymInt MaskArguments::keys(const Checker& check, const Tensor& k) const {
  if (!page_table) return k.sym_size(1);
  check.shape("page_table", *page_table, "[B,P]", {kAny, kAny});
  const double most = 1.0 * page_table->sym_size(1).maybe_as_int().value_or(0) *
                      k.sym_size(1).maybe_as_int().value_or(0);
  check.that(most <= INT32_MAX, "a row of page_table should hold fewer than 2^31 keys, got ",
             page_table->sym_size(1), " pages of ", k.sym_size(1));
  return page_table->sym_size(1) * k.sym_size(1);
}

void MaskArguments::check_pages(const Checker& check, const Tensor& q) {
  SymInt sequences = q.sym_size(0);
  if (cu_seqlens_q) {
    check.that(page_table.has_value(), "cu_seqlens_q should come with a page_table");
    check.that(sequences.sym_eq(1), "with cu_seqlens_q, q should be one packed row, got ",
               sequences);
    check_cu_seqlens(check, "cu_seqlens_q", *cu_seqlens_q);
    sequences = cu_seqlens_q->sym_size(0) - 1;
  }
  if (page_table) {
    check.that(seqused_k || key_range, "a page_table should come with seqused_k or a key_range");
    check.shape("page_table", *page_table, "[B,P]", {sequences, kAny});
    check.integer("page_table", *page_table);
  }
  if (seqused_k) {
    check.shape("seqused_k", *seqused_k, "[B]", {sequences});
    check.integer("seqused_k", *seqused_k);
  }
  if (cu_seqlens_q && !q.is_meta()) {
    cu_seqlens_q = document_offsets(check, "cu_seqlens_q", *cu_seqlens_q, q.size(1));
  }
}

Mask MaskArguments::checked(const Checker& check, const Tensor& q, const Tensor& k) {
  const SymInt all_keys = keys(check, k);
  // A symbolic size is checked when the graph runs.
  if (indices && indices->dim() == 3) {
    check.that(std::max(all_keys.maybe_as_int(), indices->sym_size(2).maybe_as_int()) <= 1 << 30,
               "with indices, the keys and the slots should each be at most 2^30, got ", all_keys,
               " and ", indices->sym_size(2));
  }
  Mask mask = checked(check, q, all_keys);
  check_pages(check, q);
  if (q.is_meta()) return {};
  mask.seqused_k = view_of(seqused_k), mask.cu_seqlens_q = view_of(cu_seqlens_q);
  if (page_table) {
    mask.page_table = view_of(page_table), mask.sequences = page_table->size(0);
    mask.pages = k.size(0), mask.page_size = std::max<int64_t>(k.size(1), 1);
    if (mask.pages == 0) mask.keys = 0;
  }
  return mask;
}

Mask MaskArguments::checked(const Checker& check, const Tensor& q, const SymInt& all_keys) {
  const SymInt batch = q.sym_size(0), queries = q.sym_size(1);
  check.that(block_size >= 1 && block_size <= INT32_MAX,
             "block_size should lie between 1 and 2^31 - 1, got ", block_size);
  if (indices) {
    check.shape("indices", *indices, "[B,Sq,K]", {batch, queries, kAny});
    check.integer("indices", *indices);
    const double listed =
        std::max<double>(indices->sym_size(2).maybe_as_int().value_or(0), 1) * block_size;
    check.that(block_size == 1 ||
                   listed <= all_keys.maybe_as_int().value_or(INT32_MAX) + 1.0 * kSpareSlots,
               "K·block_size should be at most ", kSpareSlots, " more than the ", all_keys,
               " keys, got ", indices->sym_size(2), "·", block_size);
  }
  if (key_range) {
    check.integer("key_range", *key_range);
    // A dimension of size 1 is shared.
    const auto or_one = [&](int64_t dim, const SymInt& size) {
      return key_range->dim() == 3 && is_one(key_range->sym_size(dim)) ? 1 : size;
    };
    key_range->dim() == 3
        ? check.shape("key_range", *key_range, "[B,Sq,2]",
                      {or_one(0, batch), or_one(1, queries), 2})
        : check.shape("key_range", *key_range, "[B,Sq,2] or [Sq,2]", {queries, 2});
  }
  if (block_start) {
    check.integer("block_start", *block_start);
    block_start->dim() == 2 ? check.shape("block_start", *block_start, "[B,Sq]", {batch, queries})
                            : check.shape("block_start", *block_start, "[B,Sq] or [Sq]", {queries});
  }
  if (q.is_meta()) return {};

  Mask mask{q.size(0), q.size(1), all_keys.expect_int(), causal, view_of(key_range)};
  if (key_range && key_range->dim() == 2) {
    std::swap(mask.key_range.leading[0], mask.key_range.leading[1]);  // a batch stride of 0
  }
  for (int d = 0; d < 2 && key_range && key_range->dim() == 3; ++d) {
    if (key_range->size(d) == 1) mask.key_range.leading[d] = 0;
  }
  if (indices) mask.indices = view_of(indices), mask.slots = indices->size(2) * block_size;
  mask.block_size = block_size, mask.block_start = view_of(block_start);
  return mask;
}

Tensor MaskArguments::ranges(const Tensor& q, const SymInt& keys) const {
  const SymInt queries = q.sym_size(1);
  const Tensor row = count_to(queries, q).unsqueeze(1);
  const Tensor length =
      seqused_k ? seqused_k->to(at::kLong).clamp(0, keys).view({-1, 1, 1}) : row * 0 + keys;
  const Tensor last = causal ? length + row + (1 - queries) : length + row * 0;
  Tensor range = key_range ? key_range->to(at::kLong) : last * count_to(2, q);
  range = range.clamp_min(0).minimum(length);
  if (block_start) range = range.maximum(block_start->unsqueeze(-1).minimum(length));
  return range.expand_symint({q.sym_size(0), queries, 2});
}

Tensor MaskArguments::seen_columns(const Tensor& q, const SymInt& keys) const {
  if (indices) return listed_keys(*this, keys).ge(0);
  const Tensor key = count_to(keys, q), range = ranges(q, keys);
  return key.ge(range.narrow(2, 0, 1)) & key.lt(range.narrow(2, 1, 1));
}

}  // namespace fulmen
