// The scores for decoding, and for keys in pages. Several blocks share the keys that a run of
// queries sees. They divide them on the device, so a launch is the same whatever the lengths are.
#include <algorithm>

#include "csrc/cuda/flat_rows.h"
#include "csrc/cuda/fragments.cuh"
#include "csrc/cuda/indexer/score_function.cuh"
#include "csrc/cuda/indexer/stages.h"
#include "csrc/cuda/query_runs.h"
#include "csrc/cuda/workspace.h"

namespace fulmen::cuda {
namespace {

// A step multiplies kRows heads by kKeys keys, of which each warp takes 16.
constexpr int kRows = 64, kKeys = 128, kStages = 3;
constexpr int kSharedBytes = kStages * (kRows + kKeys) * 128;
static_assert(kSplitScoreQueries == 16, "a fragment's rows");

// A step's rows are 64 heads of a lone query, or else four heads of every query.
struct HeadRows {
  int queries, heads;

  FULMEN_DEVICE bool is_lone() const { return queries == 1; }
  FULMEN_DEVICE int groups() const {
    return larger<int>(ceil_div(heads, is_lone() ? kRows : kRows / 16), 1);
  }
  FULMEN_DEVICE int query(int row) const { return is_lone() ? 0 : row % 16; }
  FULMEN_DEVICE int head(int group, int row) const {
    return is_lone() ? group * kRows + row : (group * kRows + row) / 16;
  }
  FULMEN_DEVICE bool has(int group, int row) const {
    return query(row) < queries && head(group, row) < heads;
  }
};

struct Split {
  QueryRuns runs;
  int parts;
  FlatRows heads, pool;
};

template <class E>
FULMEN_KERNEL(kThreads)
score_split(const IndexerParams p, const Split split, const ScoreRows<Accumulator<E>> out) {
  using T = Accumulator<E>;
  using Products = Accumulators<T, kRows, 16>;
  constexpr int kDepth = 128 / sizeof(E);
  using HeadTile = SharedTile<E, kRows, kDepth>;
  using KeyTile = SharedTile<E, kKeys, kDepth>;
  Coordinates at;
  const int part = at.next(split.parts);
  const QueryRun run = split.runs.at(p, at.rest);
  if (run.count == 0) return;
  const HeadRows rows{run.count, static_cast<int>(p.heads)};

  Span seen[2];  // by this lane's two queries
  FULMEN_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (Products::row(i) < run.count) seen[i] = p.visible(run.b, run.t + Products::row(i));
    if (seen[i].size() <= p.unscored_keys) seen[i] = {};
  }
  const Span both = seen[0].hull(seen[1]);
  const int64_t end = reduce_lanes<32>(both.end, Larger{});
  const int64_t begin = -reduce_lanes<32>(both.empty() ? -end : -both.begin, Larger{});
  const int64_t tiles = ceil_div(end - begin, kKeys), first_tile = tiles * part / split.parts;
  const int own_tiles = tiles * (part + 1) / split.parts - first_tile;

  const int chunks = larger<int>(ceil_div(p.dim, kDepth), 1), per_tile = rows.groups() * chunks;
  const bool heads_stay = per_tile <= kStages;
  const auto head_tile = [&](int step, int stage) {
    return HeadTile{shared_memory() + (heads_stay ? step % per_tile : stage) * HeadTile::kBytes};
  };
  const auto key_tile = [](int stage) {
    return KeyTile{shared_memory() + kStages * HeadTile::kBytes + stage * KeyTile::kBytes};
  };
  const auto first_key = [&](int step) { return begin + (first_tile + step / per_tile) * kKeys; };
  const MatrixView q{p.q.row(run.b, run.t).data, p.q.dtype, split.heads.stride, p.q.stride};
  const MatrixView k = head_of(p.k, run.b, 0, 0);
  const KeyPlaces places = p.places(run.sequence);

  Products products;
  T scores[2][Products::kLaneColumns] = {};
  const auto add_heads = [&](int group) {
    FULMEN_UNROLL
    for (int i = 0; i < Products::kLaneRows; ++i) {
      const int row = Products::row(i);
      if (!rows.has(group, row)) continue;
      const T w = read<T>(p.w.row(run.b, run.t + rows.query(row)), rows.head(group, row));
      FULMEN_UNROLL
      for (int j = 0; j < Products::kLaneColumns; ++j) {
        scores[i % 2][j] += w * ScoreFunction<T>(p)(products.at(i, j));
      }
    }
    products = {};
  };
  const auto store_scores = [&](int64_t warp_key) {
    FULMEN_UNROLL
    for (int j = 0; j < Products::kLaneColumns; ++j) {
      if (rows.is_lone()) {
        scores[0][j] += scores[1][j];
        FULMEN_UNROLL
        for (int lanes = 4; lanes < 32; lanes *= 2)
          scores[0][j] += shuffle_xor(scores[0][j], lanes);
      }
      const int64_t key = warp_key + Products::column(j);
      FULMEN_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (seen[i].contains(key)) out.of_row(run.row + Products::row(i))[key] = scores[i][j];
        scores[i][j] = 0;
      }
    }
  };

  pipeline<kStages>(
      own_tiles * per_tile,
      [&](int step, int stage) {
        const int group = step % per_tile / chunks, d = step % chunks * kDepth;
        const int64_t first = first_key(step);
        gather_tile(key_tile(stage), k.at(0, d), p.dim - d, [&](int i) {
          return split.pool.of_key(places, first + i < end ? first + i : -1);
        });
        if (heads_stay && step >= per_tile) return;
        gather_tile(head_tile(step, stage), q.at(0, d), p.dim - d, [&](int i) {
          return rows.has(group, i) ? split.heads.row(rows.query(i), rows.head(group, i)) : -1;
        });
      },
      [&](int step, int stage) {
        const int group = step % per_tile / chunks, chunk = step % chunks;
        add_block<E>(products, [&](Products& sums) {
          for_each_step<E, kDepth>(p.dim - chunk * kDepth, [&](int d) {
            const RightFragment<E> keys[] = {
                load_right<Depth::kAlongRows>(key_tile(stage), warp_index() * 16, d)};
            FULMEN_UNROLL
            for (int i = 0; i < Products::kLeft; ++i) {
              if (!rows.has(group, 16 * i)) break;
              sums.add(i, load_left<Depth::kAlongRows>(head_tile(step, stage), 16 * i, d), keys);
            }
          });
        });
        if (chunk == chunks - 1) add_heads(group);
        if (step % per_tile == per_tile - 1) store_scores(first_key(step) + warp_index() * 16);
      });
}

}  // namespace

template <class T>
void run_split_scores(const IndexerParams& p, const RowWork<T>& job) {
  int64_t ring = kKeys;
  while (ring < p.keys && ring < p.longest_range) ring *= 2;
  const bool is_ring = p.key_range && ring < p.keys;
  const int64_t columns = is_ring ? ring : round_up(p.keys + 1, 8);
  const int64_t fit = clamp(workspace_limit() / (columns * sizeof(T)), 1, 1 << 16);
  const Buffer<T> scores{clamp(p.batch * p.queries, 0, fit), columns};

  Split split{{}, 1, FlatRows::of(p.q.leading[1], p.q.leading[2]), FlatRows::of_pool(p.k)};
  IndexerParams flat = p;
  if (p.page_table) flat.k = split.pool.flattened(p.k);
  // One long sequence among short ones must not be left to a few blocks.
  constexpr int64_t kMostKeys = 8192;
  // One wave: its registers let a multiprocessor hold one block.
  const int64_t wave = device_limits().multiprocessors;
  for_each_piece(p, fit, [&](Span piece) {
    split.runs = {p, piece, kSplitScoreQueries};
    split.parts = clamp(wave / std::min(split.runs.places(), piece.size()),
                        ceil_div(columns, kMostKeys), ceil_div(columns, kKeys));
    const ScoreRows<T> rows{piece.begin,   piece.size(), columns,
                            scores.data(), nullptr,      is_ring ? ring - 1 : -1};
    with_operand<T>(p.q.dtype, [&](auto element) {
      launch(score_split<decltype(element)>, split.runs.places() * split.parts, kThreads,
             kSharedBytes, flat, split, rows);
    });
    job(rows);
  });
}

template void run_split_scores(const IndexerParams&, const RowWork<float>&);
template void run_split_scores(const IndexerParams&, const RowWork<double>&);

}  // namespace fulmen::cuda
