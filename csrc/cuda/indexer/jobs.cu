// What each job makes of a row of scores: its result and, in place, the scores' gradient.
#include "csrc/cuda/indexer/score_row.cuh"
#include "csrc/cuda/indexer/topk.cuh"
#include "csrc/cuda/kernels.h"

namespace fulmen::cuda {
namespace {

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const ScoresJob& job) {
  row.write_columns([&](int64_t s) { return row.scores[s]; }, -infinity<T>(), job.scores,
                    row.mask.columns());
}

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const ScoresBackwardJob& job) {
  // The gradient stages zero a key that is not finite, so its score has to carry the NaN.
  const Row grad = job.grad_scores.row(row.b, row.t);
  row.set_gradient([&](int64_t s) { return read<T>(grad, s) + row.scores[s] * 0; });
}

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const LseJob& job) {
  const auto soft = row.softmax();
  if (thread_index() == 0) write(job.lse.row(row.b), row.t, soft.row_max + log(soft.row_sum));
}

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const LseBackwardJob& job) {
  const auto soft = row.softmax();
  const T factor = read<T>(job.grad_lse.row(row.b), row.t) / soft.row_sum;
  row.set_gradient([&](int64_t s) { return exp(row.scores[s] - soft.row_max) * factor; });
}

// A warp for each block of keys. Its score replaces that of its first visible key.
template <class T>
FULMEN_DEVICE void score_blocks(const ScoreRow<T>& row) {
  const KeyList& own = row.listed;
  const Span all = own.seen_blocks;
  for (int64_t block = all.begin + warp_index(); block < all.end; block += kThreads / 32) {
    const Span keys = own.blocks.keys_of(block, row.seen);
    T highest = -infinity<T>();
    for (int64_t s = keys.begin + lane_index(); s < keys.end; s += 32) {
      if (own.places.holds(s)) highest = LargerOrNan{}(row.scores[s], highest);
    }
    highest = reduce_lanes<32>(highest, LargerOrNan{});
    if (lane_index() == 0) row.scores[keys.begin] = highest;
  }
  sync_block();
}

// A block is no candidate if none of its keys has a page.
FULMEN_DEVICE bool is_candidate(const KeyList& row, int64_t block) {
  return !row.places.is_paged() || row.places.holds_any(row.blocks.keys_of(block, row.seen));
}

// Calls body(block, how many candidates come before it) for each candidate, and returns their
// count.
template <class Body>
FULMEN_DEVICE int64_t for_each_candidate(const KeyList& row, Body body) {
  int64_t count = 0;
  for (int64_t first = row.seen_blocks.begin; first < row.seen_blocks.end; first += kThreads) {
    const int64_t block = first + thread_index();
    const bool counts = block < row.seen_blocks.end && is_candidate(row, block);
    const Scan scan = scan_block(counts);
    if (counts) body(block, count + scan.before);
    count += scan.total;
  }
  return count;
}

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const TopkJob& job) {
  auto* selected = reinterpret_cast<int32_t*>(job.selected.row(row.b, row.t).data);
  const KeyList& own = row.listed;
  const Span all = own.seen_blocks;
  const int64_t count =
      own.places.is_paged() ? for_each_candidate(own, [](int64_t, int64_t) {}) : all.size();
  const int64_t first = count <= job.topk ? count : job.keep_first,
                last = count <= job.topk ? 0 : job.keep_last;
  const auto keep = [&](int64_t block, int64_t place) {
    if (place < first) selected[place] = block;
    if (place >= count - last) selected[job.topk - (count - place)] = block;
  };
  if (count < all.size()) {
    for_each_candidate(own, keep);
  } else {
    for_each_in_block({0, first}, [&](int64_t place) { keep(all.begin + place, place); });
    for_each_in_block({count - last, count},
                      [&](int64_t place) { keep(all.begin + place, place); });
  }
  for_each_in_block({count, job.topk}, [&](int64_t slot) { selected[slot] = -1; });
  if (count <= job.topk) return;

  sync_block();
  const Span between{first > 0 ? selected[first - 1] + int64_t{1} : all.begin,
                     last > 0 ? selected[job.topk - last] : all.end};
  if (own.blocks.size > 1) score_blocks(row);
  const auto rank = [&](int64_t block) -> Rank<T> {
    if (count < all.size() && !is_candidate(own, block)) return 0;
    return rank_of(row.scores[own.blocks.keys_of(block, row.seen).begin]);
  };
  select_topk<T>(rank, between, job.topk - first - last, selected + first);
}

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const GivenLseJob& job) {
  const int64_t first_key = job.from_start ? row.seen.begin : 0;
  const T lse = read<T>(job.lse.row(row.b), row.t);
  const auto y = [&](int64_t s) { return exp(row.scores[s] - lse); };
  const auto p = [&](int64_t s) { return read<T>(job.target.row(row.b, row.t), s - first_key); };
  row.write_columns(y, 0, job.softmax, job.columns, first_key);
  const T mass = row.sum(p);
  row.set_gradient([&](int64_t s) { return y(s) * mass - p(s); });
}

// The loss, with what joins its rows.
template <class T>
struct RowLosses : LossJob {
  T* losses;        // [B][Sq]
  double* counted;  // the weight of the rows that see a key
  bool has_gradients;

  FULMEN_DEVICE double row_share() const {
    return reduction == Reduction::kMean && *counted != 0 ? 1 / *counted : 1.0;
  }
};

template <class T>
FULMEN_DEVICE void work_on(const ScoreRow<T>& row, const RowLosses<T>& job) {
  const auto given = [&](int64_t s) {
    return job.target ? read<T>(job.target.row(row.b, row.t), s) : row.teacher(s);
  };
  const T total = row.sum(given), divisor = job.target || total == 0 ? 1 : total;
  const auto p = [&](int64_t s) { return given(s) / divisor; };
  const auto soft = row.softmax();
  // An empty row's weight may be junk.
  const bool is_weighed = job.row_weight && row.sum([](int64_t) { return T{1}; }) > 0;
  const T weight = is_weighed ? read<T>(job.row_weight.row(row.b), row.t) : 1;
  if (job.loss) {
    const T log_sum = log(soft.row_sum);
    const T loss = row.sum([&](int64_t s) {
      const T share = p(s);
      return share == 0 ? 0 : share * (log(share) - ((row.scores[s] - soft.row_max) - log_sum));
    });
    // A NaN score shows also where the target is all zeros.
    if (thread_index() == 0) {
      job.losses[row.b * row.mask.queries + row.t] =
          soft.row_sum == soft.row_sum ? weight * loss : soft.row_sum;
    }
  }
  if (!job.has_gradients) return;
  const T factor = total / divisor / soft.row_sum;
  const T upstream =
      job.row_share() * weight * (job.grad_loss ? read<T>(job.grad_loss.row(row.b), row.t) : 1);
  row.set_gradient(
      [&](int64_t s) { return (exp(row.scores[s] - soft.row_max) * factor - p(s)) * upstream; });
}

// One block for each query.
template <class T, class Job>
FULMEN_KERNEL(kThreads)
work_on_row(const Mask mask, const ScoreRows<T> rows, const Job job) {
  work_on(ScoreRow<T>(mask, rows), job);
}

template <class T, class Job>
void run_job(const IndexerParams& p, const Job& job) {
  const Mask& mask = p;
  const RowWork<T> work = [&](ScoreRows<T> rows) {
    rows.pool_size = p.teacher.pool_size, rows.pools_by_max = p.teacher.pools_by_max;
    launch(work_on_row<T, Job>, rows.count, kThreads, kTopkSharedBytes, mask, rows, job);
  };
  if (p.indices) return run_sparse_stages(p, work);
  if (!p.page_table) return run_dense_stages(p, work);
  // Queries that share a tile may have other pages, so each gathers its own keys.
  IndexerParams every_key = p;
  every_key.slots = p.keys;
  run_sparse_stages(every_key, work);
}

// One block.
FULMEN_KERNEL(kThreads)
weigh_nonempty_rows(const Mask mask, const View weights, double* result) {
  double count = 0;
  for_each_in_block({0, mask.batch * mask.queries}, [&](int64_t i) {
    const int64_t b = i / mask.queries, t = i % mask.queries;
    if (mask.sees_any(b, t)) count += weights ? read<double>(weights.row(b), t) : 1;
  });
  count = reduce_block(count, Add{});
  if (thread_index() == 0) *result = count;
}

// One block.
template <class T>
FULMEN_KERNEL(kThreads)
reduce_losses(int64_t rows, const RowLosses<T> job) {
  const double total = sum_in_block<double>({0, rows}, [&](int64_t i) { return job.losses[i]; });
  if (thread_index() == 0) write(job.loss.row(), 0, total * job.row_share());
}

template <class T>
void run_job(const IndexerParams& p, const LossJob& job) {
  const bool reduces = job.reduction != Reduction::kNone;
  const Buffer<T> losses{reduces ? p.batch : 0, p.queries};
  const Buffer<double> count{1};
  const RowLosses<T> rows{job, reduces ? losses.data() : reinterpret_cast<T*>(job.loss.data),
                          count.data(), static_cast<bool>(p.dq)};
  if (job.reduction == Reduction::kMean) {
    launch(weigh_nonempty_rows, 1, kThreads, kReduceBytes, Mask{p}, job.row_weight, count.data());
  }
  run_job<T>(p, rows);
  if (reduces && job.loss) {
    launch(reduce_losses<T>, 1, kThreads, kReduceBytes, p.batch * p.queries, rows);
  }
}

}  // namespace

void indexer(const IndexerParams& p, const IndexerJob& any_job) {
  const bool wide = p.q.dtype == Dtype::kFloat64;
  std::visit([&](const auto& job) { wide ? run_job<double>(p, job) : run_job<float>(p, job); },
             any_job);
}

}  // namespace fulmen::cuda
