// Cuts the query rows into blocks that fit the workspace, and launches each block's stages.
#include <algorithm>

#include "csrc/cuda/indexer/key_gradient.cuh"
#include "csrc/cuda/indexer/prepare.cuh"
#include "csrc/cuda/indexer/query_gradient.cuh"
#include "csrc/cuda/indexer/scores.cuh"
#include "csrc/cuda/indexer/teacher.cuh"
#include "csrc/cuda/indexer/teacher_levels.cuh"
#include "csrc/cuda/kernels.h"
#include "csrc/cuda/workspace.h"

namespace fulmen::cuda {
namespace {

template <class E>
class IndexerDriver {
  using T = Accumulator<E>;

 public:
  IndexerDriver(const IndexerParams& p, const RowWork<T>& job)
      : p_(p), job_(job), block_(largest_block()) {
    RowBlock<T>& b = block_;
    const int64_t rows = b.rows(), gradient_rows = p.dq ? rows : 0;
    b.spans = take<Span>({b.entries, b.bands});
    b.rings = take<Ring>({rows});
    b.weights = take<T>({rows, p.heads});
    b.normalisers = take<Normaliser<T>>({rows, p.teacher.heads});
    b.teacher = take<T>({p.teacher.q ? rows : 0, b.keys, p.teacher.pool_size});
    b.scores = take<T>({rows, b.keys});
    b.levels = take<double>({p.teacher.q ? rows : 0});
    b.shared_levels = take<double>({p.teacher.q ? rows : 0});
    b.redo_spans = take<Span>({b.entries, b.bands});
    b.redo_normalisers = take<Normaliser<T>>({p.teacher.lse ? rows : 0, p.teacher.heads});
    b.signs = take<uint32_t>({p.dq ? b.entries : 0, b.keys / 32, p.heads, b.sign_queries()});
    b.d_scores = take<E>({gradient_rows, b.keys});
    b.weighted = take<E>({gradient_rows, p.heads, b.dim});
    b.row_exponents = take<int>({gradient_rows});
    b.block_exponent = take<int>({1});
    b.dw_parts = take<T>({gradient_rows, p.heads, QueryGradientTile<E>::slices(p)});
    b.finite_keys = take<E>({p.dq ? p.batch : 0, p.keys, b.dim});
    b.dk_parts = take<T>({p.dq ? b.parts : 0, p.batch, p.keys, b.dim});
  }

  void run() const {
    if (p_.dq) launch_on(block_, prepare_keys<E>, blocks_for(p_.batch * p_.keys * block_.dim));

    RowBlock<T> block = block_;
    for (block.first_batch = 0; block.first_batch < p_.batch; block.first_batch += block_.entries) {
      block.entries = std::min<int64_t>(block_.entries, p_.batch - block.first_batch);
      for (int64_t t = 0; t < p_.queries; t += block_.queries) {
        block.first_query = t;
        block.queries = std::min<int64_t>(block_.queries, p_.queries - t);
        block.bands = ceil_div(block.queries, kBand);
        if (!p_.has_own_ranges())
          block.keys = round_up(p_.visible(0, t + block.queries - 1).end, kBand);
        run_block(block);
      }
    }

    if (p_.dq) launch_on(block_, finish_dk<T>, blocks_for(p_.batch * p_.keys * p_.dim));
  }

 private:
  RowBlock<T> largest_block() const {
    RowBlock<T> b{};
    b.keys = round_up(p_.keys, kBand);
    b.column_mask = -1;
    int64_t ring = 4 * kBand;
    while (ring < b.keys && ring - 2 * kBand < p_.longest_range) ring *= 2;
    const int64_t pool_size = p_.teacher.pool_size;
    const bool tokens_fit_a_mask = (pool_size & (pool_size - 1)) == 0;
    if (p_.key_range && ring < b.keys && tokens_fit_a_mask) b.keys = ring, b.column_mask = ring - 1;
    b.dim = round_up(p_.dim, kDimAlign);
    const bool sharded(p_.teacher.group);
    const int64_t teacher_heads = sharded ? kNominalTeacherHeads : p_.teacher.heads;
    int64_t row_bytes =
        (b.keys * (p_.teacher.q ? 1 + pool_size : 1) + p_.heads + 4 * teacher_heads + 4) *
            sizeof(T) +
        sizeof(Span);
    int64_t sign_bytes = 0;
    if (p_.dq || sharded) {
      row_bytes += (b.keys + p_.heads * b.dim) * sizeof(E) + sizeof(int) +
                   p_.heads * QueryGradientTile<E>::slices(p_) * sizeof(T);
      sign_bytes = b.keys / 8 * p_.heads;
    }
    const auto bytes = [&](int64_t rows) {
      return rows * row_bytes + round_up(rows, kSignAlign) * sign_bytes + 2 * sizeof(Span);
    };

    constexpr int64_t kMaxRows = 1 << 20;
    const int64_t limit = workspace_limit();
    const int64_t rows = clamp(limit / (row_bytes + sign_bytes + 1), 1, kMaxRows);
    const int64_t unit = rows >= kBand ? kBand : (rows >= kSignAlign ? kSignAlign : 1);
    b.queries = clamp(p_.queries, 1, rows / unit * unit);
    b.bands = ceil_div(b.queries, kBand);
    const int64_t fit = std::min<int64_t>(limit / bytes(b.queries), kMaxRows / b.queries);
    b.entries = b.queries < p_.queries ? 1 : std::max<int64_t>(std::min(fit, p_.batch), 1);

    // Enough partial sums of dk to give a large GPU several blocks for each multiprocessor.
    constexpr int64_t kEnoughBlocks = 1024;
    const int64_t per_part = std::max<int64_t>(p_.batch * KeyGradientTile<E>::blocks(p_), 1);
    b.parts = clamp(kEnoughBlocks / per_part, 1, b.bands);
    return b;
  }

  template <class Element>
  Element* take(std::initializer_list<int64_t> extents) {
    const auto buffer = std::make_shared<Buffer<Element>>(extents);
    buffers_.push_back(buffer);
    return buffer->data();
  }

  template <class Kernel>
  void launch_on(const RowBlock<T>& block, Kernel kernel, int64_t blocks,
                 int shared_bytes = kReduceBytes, int threads = kThreads) const {
    launch(kernel, blocks, threads, shared_bytes, p_, block);
  }

  void run_block(const RowBlock<T>& block) const {
    launch_on(block, prepare_band<T>, int64_t{block.entries} * block.bands);
    if (p_.teacher.q) {
      with_operand<T>(p_.teacher.q.dtype, [&](auto operand) {
        run_teacher<decltype(operand)>(block.of_tokens(p_.teacher.pool_size));
      });
    }
    run_scores(block);
    job_({block.first_batch * p_.queries + block.first_query, block.rows(), block.keys,
          block.scores, p_.teacher.q ? block.teacher : nullptr, block.column_mask});
    if (!p_.dq) return;

    launch_on(block, narrow_gradient<E>, block.rows());
    using Query = QueryGradientTile<E>;
    launch_on(block, query_gradient<E>, Query::blocks(p_, block), Query::kSharedBytes,
              Query::kBlockThreads);
    launch_on(block, finish_dw<E>, blocks_for(block.rows() * p_.heads));
    using Key = KeyGradientTile<E>;
    launch_on(block, weigh_query<E>, block.rows());
    launch_on(block, key_gradient<E>, Key::blocks(p_) * block.entries * block.parts,
              Key::kSharedBytes, Key::kBlockThreads);
  }

  void run_scores(RowBlock<T> block) const {
    const int64_t tiles = PairTile<E>::blocks(block);
    const bool is_whole = ProductTile<E>::is_whole(p_.q, p_.k, p_.dim);
    if constexpr (kOnTensorCores<E>) {
      if (is_whole && p_.dim == 128) {
        launch_on(block, score_tile_128<E>, tiles, kScore128Bytes);
        if (block.column_mask < 0) return;
        block.first_turn = 1;
      }
    }
    launch_on(block, is_whole ? score_tile<E, kOnTensorCores<E>> : score_tile<E, false>, tiles,
              ProductTile<E>::kSharedBytes);
  }

  template <class Operand>
  void run_teacher(const RowBlock<T>& block) const {
    constexpr int kShared = ProductTile<Operand>::kSharedBytes;
    const Teacher& teacher = p_.teacher;
    const int64_t tiles = PairTile<Operand>::blocks(block);
    const int64_t lse_blocks = teacher_lse_blocks<Operand>(p_, block);
    constexpr bool kMayBeWhole = kOnTensorCores<Operand>;
    const bool is_whole = ProductTile<Operand>::is_whole(teacher.q, teacher.k, teacher.dim);
    const auto lse_kernel =
        is_whole ? teacher_lse<Operand, kMayBeWhole> : teacher_lse<Operand, false>;
    const auto tile_kernel =
        is_whole ? teacher_tile<Operand, kMayBeWhole> : teacher_tile<Operand, false>;
    if (!teacher.lse) launch_on(block, lse_kernel, lse_blocks, kShared);
    launch_on(block, tile_kernel, tiles, kShared);
    if (teacher.lse || teacher.group) launch_on(block, find_rows_to_redo<T>, block.rows());
    if (teacher.lse) {
      RowBlock<T> redo = block;
      redo.spans = block.redo_spans;
      redo.normalisers = block.redo_normalisers;
      launch_on(redo, lse_kernel, lse_blocks, kShared);
      launch_on(block, level_redone_row<T>, block.rows());
      redo.normalisers = block.normalisers;
      launch_on(redo, tile_kernel, tiles, kShared);
    }
    if (!teacher.group) return;
    teacher.group.max(block.shared_levels, block.rows());
    launch_on(block, raise_to_shared_level<T>, block.rows());
    teacher.group.sum(block.teacher, block.rows() * block.keys);
  }

  const IndexerParams& p_;
  const RowWork<T>& job_;
  RowBlock<T> block_;  // the largest, whose buffers every block uses
  std::vector<std::shared_ptr<void>> buffers_;
};

template <class T>
FULMEN_KERNEL(kThreads)
scale_elements(const ScaleParams p) {
  const T factor = read<T>(p.factor.row(), 0);
  for_each_in_grid(p.size,
                   [&](int64_t i) { write(p.out.row(), i, read<T>(p.in.row(), i) * factor); });
}

}  // namespace

template <class T>
void run_dense_stages(const IndexerParams& p, const RowWork<T>& job) {
  with_operand<T>(p.q.dtype, [&](auto element) { IndexerDriver<decltype(element)>(p, job).run(); });
}

template void run_dense_stages(const IndexerParams&, const RowWork<float>&);
template void run_dense_stages(const IndexerParams&, const RowWork<double>&);

void scale(const ScaleParams& p) {
  const auto kernel =
      p.in.dtype == Dtype::kFloat64 ? scale_elements<double> : scale_elements<float>;
  launch(kernel, blocks_for(ceil_div(p.size, 4)), kThreads, 0, p);
}

}  // namespace fulmen::cuda
