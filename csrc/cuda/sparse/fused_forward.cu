// The forward pass of sparse attention in one kernel, with an online softmax; and its logits alone.
#include <algorithm>
#include <cfloat>

#include "csrc/cuda/sparse/fused_block.cuh"

namespace fulmen::cuda {
namespace {

// With splits, `out` is fp32, and it and `lse` have a batch entry for each split of each entry.
// Returns junk_in(out).
template <class E, class S>
FULMEN_DEVICE float attend(const FusedBlock<E, S>& block) {
  using Logits = WarpLogits<S>;
  // The warps take turns at 16 channels of `out`.
  constexpr int kStride = 16 * S::kWarps;
  using Out = Accumulators<float, S::kRows, S::kValueDim / S::kWarps>;
  const AttentionParams& p = block.p;
  const auto& item = block.item;
  float* factors = block.per_row(S::kKeyParts);  // from the logits' warps to those of `out`
  const float scale = p.scale;

  // All the lanes of a row know its maximum, and each has a part of its sum. Only an empty row's
  // maximum is -inf: one whose logits are all -inf becomes NaN, as a softmax makes it.
  float row_max[2], row_sum[2];
  const uint32_t bits[2] = {item.bit_of(Logits::row(0)), item.bit_of(Logits::row(1))};
  FULMEN_UNROLL
  for (int i = 0; i < 2; ++i) {
    const bool has_sink = p.sink && item.split == 0 && item.has(Logits::row(i));
    row_max[i] =
        has_sink ? read<float>(p.sink.row(), item.head(Logits::row(i))) : -infinity<float>();
    row_sum[i] = Logits::key(0) == 0 ? exp(row_max[i] - finite_or_zero(row_max[i])) : 0;
  }
  const auto over_keys = [&](float (&values)[2], auto combine) {
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[i] = reduce_lanes<4>(values[i], combine);
      if (S::kKeyParts > 1 && lane_column() == 0) {
        block.per_row(Logits::part())[Logits::row(i)] = values[i];
      }
    }
    if (S::kKeyParts == 1) return;
    sync_block();
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[i] = block.per_row(0)[Logits::row(i)];
      FULMEN_UNROLL
      for (int part = 1; part < S::kKeyParts; ++part) {
        values[i] = combine(block.per_row(part)[Logits::row(i)], values[i]);
      }
    }
  };
  Out out;
  const auto scale_out = [&] {
    sync_block();
    FULMEN_UNROLL
    for (int i = 0; i < Out::kLaneRows; ++i) {
      const float factor = factors[Out::row(i)];
      FULMEN_UNROLL
      for (int j = 0; j < Out::kLaneColumns; ++j) out.at(i, j) *= factor;
    }
  };

  block.load_rows(block.q(), p.q);
  block.for_each_tile([&](auto tile) {
    Logits logits(block.q(), tile.k);
    float highest[2] = {row_max[0], row_max[1]};
    bool sees_any[2] = {};
    FULMEN_UNROLL
    for (int j = 0; j < Logits::kLaneKeys; ++j) {
      FULMEN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const bool is_seen = item.sees(tile.list, bits[i], Logits::key(j));
        logits.at(i, j) = is_seen ? rounded_product(logits.at(i, j), scale) : -infinity<float>();
        highest[i] = fmaxf(logits.at(i, j), highest[i]);
        sees_any[i] |= is_seen;
      }
    }
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i)
      highest[i] = sees_any[i] ? larger(highest[i], -FLT_MAX) : highest[i];
    over_keys(highest, Larger{});
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float base = finite_or_zero(highest[i]), shrink = fast_exp(row_max[i] - base);
      float sum = 0;
      FULMEN_UNROLL
      for (int j = 0; j < Logits::kLaneKeys; ++j) {
        sum += logits.at(i, j) = fast_exp(logits.at(i, j) - base);
      }
      row_max[i] = highest[i];
      row_sum[i] = row_sum[i] * shrink + sum;
      if (Logits::key(0) == 0) factors[Logits::row(i)] = shrink;
    }
    logits.store(block.weights());
    scale_out();
    add_product<Depth::kAlongRows, S::kKeys, kStride>(out, block.weights(), 0, 0, tile.v,
                                                      warp_index() * 16);
  });

  const int64_t entry = int64_t{item.b} * item.splits() + item.split;
  over_keys(row_sum, Add{});
  FULMEN_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (Logits::key(0) != 0) break;
    factors[Logits::row(i)] = row_sum[i] == 0 && is_infinite(row_max[i]) ? 0 : 1 / row_sum[i];
    if (!item.has(Logits::row(i))) continue;
    element<float>(p.lse.row(entry, item.head(Logits::row(i))), item.query(Logits::row(i))) =
        finite_or_zero(row_max[i]) + log(row_sum[i]);
  }
  scale_out();
  FULMEN_UNROLL
  for (int i = 0; i < Out::kLaneRows; ++i) {
    if (!item.has(Out::row(i))) continue;
    char* row = p.out.row(entry, item.query(Out::row(i)), item.head(Out::row(i))).data;
    FULMEN_UNROLL
    for (int j = 0; j < Out::kLaneColumns; j += 2) {
      const int d = warp_index() * 16 + strided_column<kStride>(j);
      if (item.splits() == 1) {
        store_pair(reinterpret_cast<E*>(row) + d, out.at(i, j), out.at(i, j + 1));
      } else {
        reinterpret_cast<float*>(row)[d] = out.at(i, j);
        reinterpret_cast<float*>(row)[d + 1] = out.at(i, j + 1);
      }
    }
  }
  return junk_in(out);
}

template <class E, class S>
FULMEN_KERNEL(S::kBlockThreads)
fused_attention(const AttentionParams p, const ScheduleOf<S> schedule) {
  FusedBlock<E, S> block{p, {p, schedule}};
  if constexpr (S::kTakesRuns) {
    if (block.item.is_idle()) return;
    do {
      const float junk = attend(block);
      if (block.item.takes_all() && !block.item.any_junk(junk)) return;
    } while (block.item.take_next_alone());
  } else {
    attend(block);
  }
}

// A warp for each head of each query.
FULMEN_KERNEL(kThreads)
merge_splits(const AttentionParams p, const View outs, const View lses, int splits) {
  const int64_t row = warp_in_grid();
  if (row >= p.batch * p.queries * p.heads) return;
  const int64_t head = row % p.heads, t = row / p.heads % p.queries, b = row / p.heads / p.queries;
  const auto lse_of = [&](int i) { return element<float>(lses.row(b * splits + i, head), t); };
  float base = -infinity<float>(), total = 0;
  for (int i = 0; i < splits; ++i) base = larger(lse_of(i), base);
  base = finite_or_zero(base);
  for (int i = 0; i < splits; ++i) total += exp(lse_of(i) - base);
  if (lane_index() == 0) write(p.lse.row(b, head), t, base + log(total));
  for (int d = lane_index(); d < p.value_dim; d += 32) {
    float sum = 0;
    for (int i = 0; i < splits; ++i) {
      if (total != 0 && lse_of(i) == -infinity<float>()) continue;
      sum += exp(lse_of(i) - base) * element<float>(outs.row(b * splits + i, t, head), d);
    }
    write(p.out.row(b, t, head), d, total == 0 ? sum : sum / total);
  }
}

template <class E, class S>
FULMEN_KERNEL(S::kBlockThreads)
fused_qk(const AttentionParams p, const QuerySchedule schedule, float* products, int64_t stride) {
  using Logits = WarpLogits<S>;
  const FusedBlock<E, S> block{p, {p, schedule}};
  products += (block.item.number * p.heads + block.item.head(0)) * stride;
  block.load_rows(block.q(), p.q);
  block.for_each_tile([&](auto tile) {
    Logits logits(block.q(), tile.k);
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (!block.item.has(Logits::row(i))) break;
      float* row = products + Logits::row(i) * stride + tile.first_place;
      FULMEN_UNROLL
      for (int j = 0; j < Logits::kLaneKeys; ++j) row[Logits::key(j)] = logits.at(i, j);
    }
  });
}

template <class E, class S>
void attend_by_query(const AttentionParams& p, const FlatRows& pool, const DeviceLimits& limits) {
  // A decoding step has too few queries for the card, so their slots are split.
  const int64_t blocks = p.batch * p.queries * S::blocks_for_a_query(p);
  const int64_t spread = clamp(limits.multiprocessors / blocks, 1, ceil_div(p.slots, 2 * S::kKeys));
  // Small blocks share a multiprocessor, but each should read many more bytes than it writes.
  const int64_t resident = clamp(limits.shared_bytes / S::kSharedBytes, 1, 4);
  const int splits =
      std::max(spread, std::min(resident * limits.multiprocessors / blocks, p.slots / 128));
  const auto kernel = fused_attention<E, S>;
  const QuerySchedule schedule{pool, splits};
  if (splits == 1) return launch(kernel, blocks, S::kBlockThreads, S::kSharedBytes, p, schedule);

  const int64_t rows = p.batch * p.queries * p.heads;
  const Buffer<float> outs{splits, rows, p.value_dim}, lses{splits, rows};
  AttentionParams part = p;
  part.out = {reinterpret_cast<char*>(outs.data()),
              Dtype::kFloat32,
              {p.queries * p.heads * p.value_dim, p.heads * p.value_dim, p.value_dim},
              1};
  part.lse = {
      reinterpret_cast<char*>(lses.data()), Dtype::kFloat32, {p.heads * p.queries, p.queries}, 1};
  launch(kernel, blocks * splits, S::kBlockThreads, S::kSharedBytes, part, schedule);
  launch(merge_splits, blocks_of_warps(rows), kThreads, 0, p, part.out, part.lse, splits);
}

template <class E, class S>
void run_forward(AttentionParams p, const DeviceLimits& limits) {
  const FlatRows pool = FlatRows::of_pool(p.k);
  if (p.page_table) p.k = pool.flattened(p.k), p.v = FlatRows::of_pool(p.v).flattened(p.v);
  if constexpr (S::kTakesRuns) {
    for_each_run_schedule(p, pool, S::run_size(p), [&](const RunSchedule& schedule) {
      launch(fused_attention<E, S>, schedule.runs.places() * p.kv_heads, S::kBlockThreads,
             S::kSharedBytes, p, schedule);
    });
  } else {
    attend_by_query<E, S>(p, pool, limits);
  }
}

}  // namespace

bool fused_forward(const AttentionParams& p) {
  const DeviceLimits limits = device_limits();
  return with_fused_shape(AttentionShapes<FusedPass::kForward>{}, p, limits,
                          [&](auto element, auto shape) {
                            run_forward<decltype(element), decltype(shape)>(p, limits);
                          });
}

bool fused_logits(const AttentionParams& p, Span rows, float* logits, int64_t stride) {
  // Fewer heads, or narrower ones, would gather no less than gathered_qk does.
  constexpr FusedPass kPass = FusedPass::kLogits;
  using Shapes = std::tuple<FusedShape<kPass, 576, 64, 64, 8>, FusedShape<kPass, 576, 64, 32, 8>,
                            FusedShape<kPass, 512, 64, 64, 8>, FusedShape<kPass, 512, 64, 32, 8>>;
  return with_fused_shape(Shapes{}, p, device_limits(), [&](auto element, auto shape) {
    using S = decltype(shape);
    launch(fused_qk<decltype(element), S>, rows.size() * S::blocks_for_a_query(p), S::kBlockThreads,
           S::kSharedBytes, p, QuerySchedule{{}, 1, rows.begin}, logits, stride);
  });
}

}  // namespace fulmen::cuda
