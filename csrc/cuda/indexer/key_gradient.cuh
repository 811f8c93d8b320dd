// The key-gradient stage: dk += Mᵀ @ (w · q), with M = dI · f′(q·k).
//
// A block owns its keys in one of a few partial sums, which are added in order at the end. So no
// floating-point atomic is needed, and every run gives the same bits.
#pragma once

#include "csrc/cuda/indexer/row_block.cuh"

namespace fulmen::cuda {

// One block for each query. NaN and inf become 0, or 0 · NaN would spoil the keys that the query
// does not see. For those that it sees, dI is NaN already.
template <class E>
FULMEN_KERNEL(kThreads)
weigh_query(const IndexerParams p, const RowBlockOf<E> block) {
  using T = Accumulator<E>;
  const int entry = block_index() / block.queries, query = block_index() % block.queries;
  const int dim = block.dim;
  for (int i = thread_index(); i < p.heads * dim; i += kThreads) {
    const int head = i / dim, d = i % dim;
    const int64_t row = block.head_row(entry, p.heads, head, query);
    const Row q = p.q.row(block.first_batch + entry, block.first_query + query, head);
    T value = d < p.dim ? finite_or_zero(block.weights[row] * widen(element<E>(q, d))) : 0;
    if constexpr (kNeedsScaling<E>) {
      value = ldexpf(value, block.row_exponents[block_index()] - *block.block_exponent);
    }
    static_cast<E*>(block.weighted)[row * dim + d] = narrow<E>(value);
  }
}

// A block's four warps take different keys. A step is 16 queries of 4 heads.
template <class E>
struct KeyGradientTile {
  static constexpr int kBlockThreads = 128, kQueries = 16, kHeads = 4;
  static constexpr int kStages = sizeof(E) == 8 ? 2 : 3;
  static constexpr int kDim = kOnTensorCores<E> ? 64 : 32, kWarpKeys = kDim, kKeys = 4 * kWarpKeys;
  static constexpr int kWords = kKeys / 32;
  using Gradients = SharedTile<E, kQueries, kKeys>;
  using Queries = SharedTile<E, kQueries, kDim>;
  using Signs = uint32_t[kWords][kHeads][kQueries];
  using Acc = Accumulators<Accumulator<E>, kWarpKeys, kDim>;
  static constexpr int kStageBytes = Gradients::kBytes + kHeads * Queries::kBytes + sizeof(Signs);
  static constexpr int kSharedBytes = kStages * kStageBytes;

  FULMEN_DEVICE explicit KeyGradientTile(int stage)
      : gradients{shared_memory() + stage * kStageBytes},
        signs(*reinterpret_cast<Signs*>(queries(kHeads).data)) {}

  FULMEN_DEVICE Queries queries(int head) const {
    return {gradients.data + Gradients::kBytes + head * Queries::kBytes};
  }

  // For one batch entry and one partial sum.
  static int64_t blocks(const IndexerParams& p) {
    return ceil_div(p.keys, kKeys) * ceil_div(p.dim, kDim);
  }

  Gradients gradients;
  Signs& signs;
};

// Adds the band that starts at query `first` to the sums of the keys from `key`.
template <class E>
FULMEN_DEVICE void add_band(const IndexerParams& p, const RowBlockOf<E>& block, int entry,
                            int first, int64_t key, int first_d,
                            typename KeyGradientTile<E>::Acc& sums) {
  using Tile = KeyGradientTile<E>;
  using Acc = typename Tile::Acc;
  const Span span = block.span(entry, first);
  const int warp_key = warp_index() * Tile::kWarpKeys;
  const bool warp_is_needed = key + warp_key >= span.begin && key + warp_key < span.end;
  const int heads = p.heads, end = smaller(first + kBand, block.queries);
  using GradientCopy = RowCopy<Tile::kBlockThreads, typename Tile::Gradients>;
  using QueryCopy = RowCopy<Tile::kBlockThreads, typename Tile::Queries>;
  const int64_t own_key = key + GradientCopy::column();
  // A thread copies the signs of four queries.
  const int offset = thread_index() % 4 * 4, own_head = thread_index() / 4 % Tile::kHeads;
  const int word = thread_index() / 4 / Tile::kHeads;
  const bool has_signs = word < Tile::kWords && key + word * 32 < span.end;
  const uint32_t* signs = block.sign_words(entry, key + word * 32, heads, own_head) + offset;
  const int sign_queries = round_up(block.queries, kSignAlign);
  const E* gradients = static_cast<const E*>(block.d_scores) + block.row(entry, 0) * block.keys +
                       block.column(key) + GradientCopy::offset(block.keys);
  const E* weighted = static_cast<const E*>(block.weighted) +
                      block.head_row(entry, heads, 0, 0) * block.dim + first_d +
                      QueryCopy::offset(block.dim);

  int next_query = first, next_head = 0;
  uint32_t held = 0;  // a bit for each pass
  auto stream = stream_of<Tile::kStages>([&](int stage) {
    if (next_query >= end) return;
    const Tile tile(stage);
    if (next_head == 0) {
      held = 0;
      FULMEN_NO_UNROLL
      for (int pass = 0; pass < GradientCopy::kPasses && own_key < span.end; ++pass) {
        held |= block.held(entry, next_query + GradientCopy::row(pass)).holds(own_key) << pass;
      }
    }
    GradientCopy::start_where(tile.gradients, gradients + next_query * block.keys, block.keys,
                              [&](int pass) { return held >> pass & 1; });
    const E* from = weighted + (int64_t{next_head} * block.queries + next_query) * block.dim;
    FULMEN_UNROLL
    for (int h = 0; h < Tile::kHeads; ++h, from += block.queries * block.dim) {
      QueryCopy::start(tile.queries(h), from, block.dim,
                       next_head + h < heads ? end - next_query : 0);
    }
    if (has_signs && next_head + own_head < heads) {
      copy_async(&tile.signs[word][own_head][offset],
                 signs + int64_t{next_head} * sign_queries + next_query, 16);
    }
    if ((next_head += Tile::kHeads) >= heads) next_head = 0, next_query += Tile::kQueries;
  });

  const int steps = ceil_div(end - first, Tile::kQueries) * ceil_div(heads, Tile::kHeads);
  FULMEN_NO_UNROLL
  for (int step = 0, heads_left = 0; step < steps; ++step, heads_left -= Tile::kHeads) {
    const Tile tile(stream.next());
    if (heads_left <= 0) heads_left = heads;
    if (!warp_is_needed) continue;
    add_block<E>(sums, [&](Acc& to) {
      for_each_step<E, Tile::kQueries>(Tile::kQueries, [&](int query) {
        LeftFragment<E> left[Acc::kLeft];
        FULMEN_UNROLL
        for (int i = 0; i < Acc::kLeft; ++i) {
          left[i] = load_left<Depth::kDownColumns>(tile.gradients, warp_key + i * 16, query);
        }
        FULMEN_NO_UNROLL
        for (int h = 0; h < smaller(Tile::kHeads, heads_left); ++h) {
          RightFragment<E> right[Acc::kRight];
          FULMEN_UNROLL
          for (int j = 0; j < Acc::kRight; ++j) {
            right[j] = load_right<Depth::kDownColumns>(tile.queries(h), j * 16, query);
          }
          FULMEN_UNROLL
          for (int i = 0; i < Acc::kLeft; ++i) {
            const uint32_t* words = tile.signs[warp_key / 32 + i / 2][h] + query;
            to.add(i, masked<Depth::kDownColumns>(left[i], words, i % 2 * 16), right);
          }
        }
      });
    });
  }
  sync_block();  // the next band reuses the stages
}

template <class E>
FULMEN_KERNEL(KeyGradientTile<E>::kBlockThreads)
key_gradient(const IndexerParams p, const RowBlockOf<E> block) {
  using Tile = KeyGradientTile<E>;
  using Acc = typename Tile::Acc;
  Coordinates at;
  const int first_d = at.next(ceil_div(p.dim, Tile::kDim)) * Tile::kDim;
  const int part = at.next(block.parts);
  const int64_t key = int64_t{at.next(ceil_div(p.keys, Tile::kKeys))} * Tile::kKeys;
  const int entry = at.rest;

  Acc sums;
  bool touched = false;
  for (int band = part; band < block.bands; band += block.parts) {
    if (block.span(entry, band * kBand).overlap({key, key + Tile::kKeys}).empty()) continue;
    add_band<E>(p, block, entry, band * kBand, key, first_d, sums);
    touched = true;
  }
  if (!touched) return;

  const int64_t first_row = (part * p.batch + block.first_batch + entry) * p.keys;
  const int exponent = *block.block_exponent;
  Acc::for_each([&](int i, int j) {
    const int64_t s = key + warp_index() * Tile::kWarpKeys + Acc::row(i);
    if (s >= p.keys) return;
    auto sum = sums.at(i, j);
    if constexpr (kNeedsScaling<E>) sum = ldexpf(sum, exponent);
    block.dk_parts[(first_row + s) * block.dim + first_d + Acc::column(j)] += sum;
  });
}

}  // namespace fulmen::cuda
