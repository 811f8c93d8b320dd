// The teacher stage: attention summed over its heads, and before that each head's lse.
#pragma once

#include "csrc/cuda/indexer/products.cuh"

namespace fulmen::cuda {

// exp(product · scale - lse). A row shares the two factors of log2(e).
template <class E, class T>
FULMEN_DEVICE T share_of(T product, T scale, T lse) {
  if constexpr (kOnTensorCores<E>) return fast_exp2(product * (scale * kLog2e) - lse * kLog2e);
  return exp(product * scale - lse);
}

// It needs no mask, because the row stage reads only the keys that a query sees.
template <class E, bool Whole>
FULMEN_KERNEL(kThreads)
teacher_tile(const IndexerParams p, const RowBlockOf<E> block) {
  using Tile = PairTile<E>;
  using Acc = typename Tile::Acc;
  using T = Accumulator<E>;
  const Teacher& teacher = p.teacher;
  const int group = teacher.heads / larger<int64_t>(teacher.kv_heads, 1);
  const auto scale = static_cast<T>(teacher.scale);
  Tile::for_each(block, [&](Corner tile) {
    const int64_t b = block.first_batch + tile.entry, t = block.first_query + tile.query;
    const Corner warp = Tile::of_warp(tile);
    Acc mass;
    HeadValues<Acc, Normaliser<T>> by(block, block.normalisers, teacher.heads, warp);
    int in_group = 0;
    Tile::template multiply<Whole>(
        teacher.heads, block.queries - tile.query, teacher.dim, teacher.kv_heads == 1,
        {head_of(teacher.q, b, t, 0), head_of(teacher.k, b, tile.key, 0),
         p.keys * teacher.pool_size - tile.key},
        [&](typename Tile::Factors& head) {
          head.queries = head.queries.shifted(teacher.q.leading[2]);
          if (++in_group == group)
            in_group = 0, head.keys = head.keys.shifted(teacher.k.leading[2]);
        },
        [&](int) { by.load_next(); },
        [&](int, Acc& logits) {
          Acc::for_each([&](int i, int j) {
            const T share = share_of<E>(logits.at(i, j) - by[i].row_max, scale, by[i].lse);
            if (!is_infinite(by[i].lse)) mass.at(i, j) += share;
          });
        });
    warp.store(block, mass, block.teacher);
  });
}

// Σ exp((x - row_max) · |scale|) over some values x, whose largest is `row_max`.
template <class T>
struct RunningSum {
  T row_max, total;

  FULMEN_DEVICE T base() const { return is_infinite(row_max) ? 0 : row_max; }

  FULMEN_DEVICE void raise(T higher, T rate) {
    const RunningSum before = *this;
    row_max = larger(higher, row_max);
    if (total != 0) total *= exp((before.base() - base()) * rate);
  }

  FULMEN_DEVICE void merge(RunningSum other, T rate) {
    raise(other.row_max, rate);
    other.raise(row_max, rate);
    total += other.total;
  }
};

template <class E>
int64_t teacher_lse_blocks(const IndexerParams& p, const RowBlockOf<E>& block) {
  return block.entries * ceil_div(block.queries, ProductTile<E>::kSide) * p.teacher.heads;
}

// One head of a tile of queries, over all their keys.
template <class E, bool Whole>
FULMEN_KERNEL(kThreads)
teacher_lse(const IndexerParams p, const RowBlockOf<E> block) {
  using Tile = ProductTile<E>;
  using Acc = typename Tile::Acc;
  using T = Accumulator<E>;
  constexpr int kRows = Acc::kLaneRows;
  const Teacher& teacher = p.teacher;
  Coordinates at;
  const int first = at.next(ceil_div(block.queries, Tile::kSide)) * Tile::kSide;
  const int head = at.next(teacher.heads), entry = at.rest;
  const int kv_head = head / static_cast<int>(teacher.heads / teacher.kv_heads);
  const int64_t b = block.first_batch + entry;
  const Span span = block.span(entry, first);
  if (span.empty() && teacher.lse) return;  // a band that is not redone
  const T sign = teacher.scale < 0 ? -1 : 1, rate = static_cast<T>(teacher.scale) * sign;

  Span seen[kRows];
  RunningSum<T> sums[kRows];
  FULMEN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const int query = first + Tile::warp_row() + Acc::row(i);
    seen[i] = query < block.queries ? block.visible(p, entry, query) : Span{};
    sums[i] = {-infinity<T>(), 0};
  }
  Tile::template multiply<Whole>(
      span.size() / Tile::kSide, block.queries - first, teacher.dim, false,
      {head_of(teacher.q, b, block.first_query + first, head),
       head_of(teacher.k, b, span.begin, kv_head), p.keys * teacher.pool_size - span.begin},
      [&](typename Tile::Factors& tile) {
        tile.keys = tile.keys.at(Tile::kSide, 0), tile.key_count -= Tile::kSide;
      },
      [](int) {},
      [&](int64_t tile, Acc& logits) {
        const int64_t key = span.begin + tile * Tile::kSide + Tile::warp_key();
        FULMEN_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const int begin = clamp(seen[i].begin - key, 0, Tile::kWarpKeys);
          const int end = clamp(seen[i].end - key, 0, Tile::kWarpKeys);
          FULMEN_UNROLL
          for (int j = 0; j < Acc::kLaneColumns; ++j) logits.at(i, j) *= sign;
          if (begin > 0 || end < Tile::kWarpKeys) {  // most tiles lie wholly inside the range
            FULMEN_UNROLL
            for (int j = 0; j < Acc::kLaneColumns; ++j) {
              if (Acc::column(j) < begin || Acc::column(j) >= end) logits.at(i, j) = -infinity<T>();
            }
          }
          T row_max = -infinity<T>(), total = 0;
          FULMEN_UNROLL
          for (int j = 0; j < Acc::kLaneColumns; ++j) row_max = larger(logits.at(i, j), row_max);
          sums[i].raise(row_max, rate);
          FULMEN_UNROLL
          for (int j = 0; j < Acc::kLaneColumns; ++j) {
            const T x = logits.at(i, j);  // at a scale of 0, -inf would give NaN
            if (x != -infinity<T>()) total += exp_for<E>((x - sums[i].base()) * rate);
          }
          sums[i].total += total;
        }
      });

  // Eight lanes, of two warps, hold the parts of a row.
  auto* parts = reinterpret_cast<RunningSum<T>*>(shared_memory());
  FULMEN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const int row = Tile::warp_row() + Acc::row(i);
    parts[row * 8 + warp_index() % 2 * 4 + lane_index() % 4] = sums[i];
  }
  sync_block();
  const int row = thread_index();
  if (row >= Tile::kSide || first + row >= block.queries) return;
  RunningSum<T> sum = parts[row * 8];
  for (int part = 1; part < 8; ++part) sum.merge(parts[row * 8 + part], rate);
  block.normalisers[block.head_row(entry, teacher.heads, head, first + row)] = {sum.base() * sign,
                                                                                log(sum.total)};
}

}  // namespace fulmen::cuda
