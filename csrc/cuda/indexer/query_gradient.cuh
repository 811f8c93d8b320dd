// The query-gradient stage. With M = dI · f′(q·k), and g = M @ k:
// dq = w · g and dw = Σ_d q · g. M is made in registers, from dI and the sign bits.
#pragma once

#include "csrc/cuda/indexer/row_block.cuh"

namespace fulmen::cuda {

// A block takes 32 queries and one slice of the head size; its four warps take different heads.
template <class E>
struct QueryGradientTile {
  static constexpr int kBlockThreads = 128, kQueries = kSignAlign, kStages = 3;
  static constexpr int kWarpHeads = kOnTensorCores<E> ? 2 : 1, kHeads = 4 * kWarpHeads;
  static constexpr int kDim = kOnTensorCores<E> ? 64 : 32, kKeys = kDim, kWords = kKeys / 32;
  using Gradients = SharedTile<E, kQueries, kKeys>;
  using Keys = SharedTile<E, kKeys, kDim>;
  using Signs = uint32_t[kWords][kHeads][kQueries];
  using Acc = Accumulators<Accumulator<E>, kQueries, kDim>;
  static constexpr int kStageBytes = Gradients::kBytes + Keys::kBytes + sizeof(Signs);
  static constexpr int kSharedBytes = kStages * kStageBytes;

  FULMEN_DEVICE explicit QueryGradientTile(int stage)
      : gradients{shared_memory() + stage * kStageBytes},
        keys{gradients.data + Gradients::kBytes},
        signs(*reinterpret_cast<Signs*>(keys.data + Keys::kBytes)) {}

  FULMEN_HOST_DEVICE static int64_t slices(const IndexerParams& p) { return ceil_div(p.dim, kDim); }

  static int64_t blocks(const IndexerParams& p, const RowBlockOf<E>& block) {
    return block.entries * ceil_div(block.queries, kQueries) * ceil_div(p.heads, kHeads) *
           slices(p);
  }

  Gradients gradients;
  Keys keys;
  Signs& signs;
};

// Writes one head's slice of dq, and its part of dw.
template <class E>
FULMEN_DEVICE void write_query_gradient(const IndexerParams& p, const RowBlockOf<E>& block,
                                        int entry, int first, int head, int slice,
                                        typename QueryGradientTile<E>::Acc& g) {
  using Tile = QueryGradientTile<E>;
  using Acc = typename Tile::Acc;
  using T = Accumulator<E>;
  FULMEN_UNROLL
  for (int i = 0; i < Acc::kLaneRows; ++i) {
    const int query = first + Acc::row(i);
    const int64_t b = block.first_batch + entry, t = block.first_query + query;
    const int64_t row = block.row(entry, query);
    T dot = 0;
    if (query < block.queries) {
      const bool empty = p.visible(b, t).empty();  // its q and w may be junk
      const T factor = kNeedsScaling<E> ? ldexpf(1, block.row_exponents[row]) : 1;
      const T weight = empty ? 0 : block.weights[block.head_row(entry, p.heads, head, query)];
      const Row q = p.q.row(b, t, head), dq = p.dq.row(b, t, head);
      FULMEN_UNROLL
      for (int j = 0; j < Acc::kLaneColumns; ++j) {
        const int d = slice * Tile::kDim + Acc::column(j);
        if (d >= p.dim) continue;
        const T sum = g.at(i, j) * factor;
        if (!empty) dot += sum * widen(element<E>(q, d));
        if (dq.dtype == kDtype<E>) {
          element<E>(dq, d) = narrow<E>(sum * weight);
        } else {
          element<T>(dq, d) = sum * weight;
        }
      }
    }
    dot = reduce_lanes<4>(dot, Add{});
    if (query < block.queries && lane_column() == 0) {
      block.dw_parts[(row * p.heads + head) * Tile::slices(p) + slice] = dot;
    }
  }
}

template <class E>
FULMEN_KERNEL(QueryGradientTile<E>::kBlockThreads)
query_gradient(const IndexerParams p, const RowBlockOf<E> block) {
  using Tile = QueryGradientTile<E>;
  using Acc = typename Tile::Acc;
  Coordinates at;
  const int slice = at.next(Tile::slices(p));
  const int first_head = at.next(ceil_div(p.heads, Tile::kHeads)) * Tile::kHeads;
  const int tiles = ceil_div(block.queries, Tile::kQueries);
  const int first = (tiles - 1 - at.next(tiles)) * Tile::kQueries;  // the longest causal rows first
  const int entry = at.rest, warp_head = warp_index() * Tile::kWarpHeads;
  const Span span = block.span(entry, first);
  const E* gradients = static_cast<const E*>(block.d_scores) + block.row(entry, first) * block.keys;
  const E* keys = static_cast<const E*>(block.finite_keys) +
                  (block.first_batch + entry) * p.keys * block.dim + slice * Tile::kDim;

  using GradientCopy = RowCopy<Tile::kBlockThreads, typename Tile::Gradients>;
  using KeyCopy = RowCopy<Tile::kBlockThreads, typename Tile::Keys>;
  gradients += GradientCopy::offset(block.keys), keys += KeyCopy::offset(block.dim);

  Acc g[Tile::kWarpHeads];
  pipeline<Tile::kStages>(
      ceil_div(smaller(span.end, p.keys) - span.begin, Tile::kKeys),
      [&](int64_t step, int stage) {
        const Tile tile(stage);
        const int64_t key = span.begin + step * Tile::kKeys, column = block.column(key);
        GradientCopy::start_where(tile.gradients, gradients + column, block.keys, [&](int pass) {
          return block.held(entry, first + GradientCopy::row(pass)).holds(key);
        });
        KeyCopy::start(tile.keys, keys + key * block.dim, block.dim,
                       smaller<int64_t>(p.keys - key, Tile::kKeys));
        // A thread copies the signs of four queries.
        const int query = thread_index() % 8 * 4, head = thread_index() / 8 % Tile::kHeads;
        const int word = thread_index() / 8 / Tile::kHeads;
        if (word < Tile::kWords && first_head + head < p.heads) {
          copy_async(
              &tile.signs[word][head][query],
              block.sign_words(entry, key + word * 32, p.heads, first_head + head) + first + query,
              16);
        }
      },
      [&](int, int stage) {
        if (first_head + warp_head >= p.heads) return;
        const Tile tile(stage);
        // Tensor cores share each fragment between two heads; otherwise there is one.
        add_block<E>(g[0], [&](Acc& first_sums) {
          for_each_step<E, Tile::kKeys>(Tile::kKeys, [&](int key) {
            RightFragment<E> right[Acc::kRight];
            FULMEN_UNROLL
            for (int j = 0; j < Acc::kRight; ++j) {
              right[j] = load_right<Depth::kDownColumns>(tile.keys, j * 16, key);
            }
            FULMEN_UNROLL
            for (int i = 0; i < Acc::kLeft; ++i) {
              const auto left = load_left<Depth::kAlongRows>(tile.gradients, i * 16, key);
              FULMEN_UNROLL
              for (int h = 0; h < Tile::kWarpHeads; ++h) {
                const uint32_t* words = tile.signs[key / 32][warp_head + h] + i * 16;
                (h == 0 ? first_sums : g[h])
                    .add(i, masked<Depth::kAlongRows>(left, words, key % 32), right);
              }
            }
          });
        });
      });

  FULMEN_UNROLL
  for (int h = 0; h < Tile::kWarpHeads; ++h) {
    const int head = first_head + warp_head + h;
    if (head < p.heads) write_query_gradient<E>(p, block, entry, first, head, slice, g[h]);
  }
}

template <class E>
FULMEN_KERNEL(kThreads)
finish_dw(const IndexerParams p, const RowBlockOf<E> block) {
  const int64_t slices = QueryGradientTile<E>::slices(p);
  for_each_in_grid(block.rows() * p.heads, [&](int64_t i) {
    Accumulator<E> sum = 0;
    for (int64_t slice = 0; slice < slices; ++slice) sum += block.dw_parts[i * slices + slice];
    const int64_t row = i / p.heads;
    write(
        p.dw.row(block.first_batch + row / block.queries, block.first_query + row % block.queries),
        i % p.heads, sum);
  });
}

}  // namespace fulmen::cuda
