// What each job makes of a row of scores: its result and, in place, the scores' gradient.
#pragma once

#include "csrc/cpu/indexer/driver.h"
#include "csrc/cpu/indexer/screened_topk.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
void run_job(const IndexerParams& p, const ScoresJob& job) {
  run_stages<T>(p, [&](ScoreRow<T> row) {
    row.write_columns(row.scores, -kInfinity<T>, job.scores, p.columns());
  });
}

template <class T>
void run_job(const IndexerParams& p, const ScoresBackwardJob& job) {
  run_stages<T>(p, [&](ScoreRow<T> row) {
    row.read_target(job.grad_scores, p.columns());
    // The gradient stages zero a key that is not finite, so its score has to carry the NaN.
    for_each_vector<T>(row.size, [=](auto at) {
      at.store(row.scores, at.load(row.target) + at.load(row.scores) * 0);
    });
  });
}

template <class T>
void run_job(const IndexerParams& p, const LseJob& job) {
  run_stages<T>(p, [&](ScoreRow<T> row) {
    const auto soft = row.softmax();
    const T lse = soft.row_max + std::log(soft.row_sum);
    write_value(lse, job.lse.row(row.batch), row.query);
  });
}

template <class T>
void run_job(const IndexerParams& p, const LseBackwardJob& job) {
  run_stages<T>(p, [&](ScoreRow<T> row) {
    const T factor = row.value_in(job.grad_lse) / row.softmax().row_sum;
    for_each_vector<T>(row.size,
                       [=](auto at) { at.store(row.scores, at.load(row.weights) * factor); });
  });
}

template <class T>
void run_job(const IndexerParams& p, const TopkJob& job) {
#if FULMEN_VECTOR_BYTES > 16
  bool is_fp32 = false;  // bf16's dot product is twice as fast as it is
  with_word<T>(p.q.dtype, [&](auto word) { is_fp32 = std::is_same_v<decltype(word), float>; });
  if (is_fp32 && ScreenedTopk::may_pay(p, job) && ScreenedTopk(p, job).run()) return;
#endif
  if (!p.cu_seqlens_q) {
    return run_stages<T>(p, [&](ScoreRow<T> row) { select_blocks(p, job, row); });
  }
  // A tile of keys belongs to one sequence, so each is a call of its own.
  fill(reinterpret_cast<int32_t*>(job.selected.data), p.queries * job.topk, -1);
  for (int64_t number = 0; number < p.sequences; ++number) {
    const int64_t first = p.cu_seqlens_q.row().integer(number);
    IndexerParams own = p;
    TopkJob own_job = job;
    own.queries = p.cu_seqlens_q.row().integer(number + 1) - first, own.cu_seqlens_q = {};
    for (View* x : {&own.q, &own.w, &own.key_range, &own_job.selected}) {
      x->data = x->row(0, first).data;
    }
    own.block_start.data = p.block_start.row().from(first).data;
    own.seqused_k.data = p.seqused_k.row().from(number).data;
    own.page_table.data = p.page_table.row(number).data;
    run_job<T>(own, own_job);
  }
}

template <class T>
T target_mass(ScoreRow<T> row) {
  return sum_over<T>(row.size, [=](auto at) { return at.load(row.target); });
}

// dI = upstream · (y · Σp - p), where weights · factor is y · Σp.
template <class T>
void set_kl_gradient(ScoreRow<T> row, T factor, T upstream) {
  for_each_vector<T>(row.size, [=](auto at) {
    at.store(row.scores, (at.load(row.weights) * factor - at.load(row.target)) * upstream);
  });
}

template <class T>
T kl_of_row(const IndexerParams& p, const LossJob& job, ScoreRow<T> row, double row_share) {
  const T weight = job.row_weight ? row.value_in(job.row_weight) : 1;
  if (job.target) row.read_target(job.target, p.columns());
  T mass = target_mass(row), loss = 0;
  if (!job.target && mass != 0) {
    for_each_vector<T>(row.size,
                       [=](auto at) { at.store(row.target, at.load(row.target) / mass); });
    mass = 1;
  }
  const auto soft = row.softmax();
  if (job.loss) {
    const T log_sum = std::log(soft.row_sum);
    loss = sum_over<T>(row.size, [=](auto at) {
      const Vec<T> share = at.load(row.target);
      const Vec<T> log_y = (at.load(row.scores) - soft.row_max) - log_sum;
      return share == 0 ? Vec<T>{} : share * (log(share) - log_y);
    });
  }
  const T upstream = row_share * weight * (job.grad_loss ? row.value_in(job.grad_loss) : 1);
  if (p.dq) set_kl_gradient(row, mass / soft.row_sum, upstream);
  if (row.size == 0) return 0;                                     // its weight may be junk
  return std::isnan(soft.row_sum) ? soft.row_sum : weight * loss;  // also for a target of zeros
}

template <class T>
void run_job(const IndexerParams& p, const LossJob& job) {
  const Buffer<T> losses{p.batch, p.queries};
  const int64_t rows = p.batch * p.queries;
  double counted = 0;
  for (int64_t i = 0; i < rows && job.reduction == Reduction::kMean; ++i) {
    const int64_t b = i / p.queries, t = i % p.queries;
    if (p.sees_any(b, t)) counted += job.row_weight ? read_value<T>(job.row_weight.row(b), t) : 1;
  }
  const double row_share = counted == 0 ? 1 : 1 / counted;
  run_stages<T>(p, [&](ScoreRow<T> row) {
    losses[row.batch * p.queries + row.query] = kl_of_row(p, job, row, row_share);
  });
  if (!job.loss) return;
  T* result = reinterpret_cast<T*>(job.loss.data);
  if (job.reduction == Reduction::kNone) {
    std::copy_n(losses.data(), rows, result);
  } else {
    *result = std::accumulate(losses.data(), losses.data() + rows, 0.0) * row_share;
  }
}

template <class T>
void run_job(const IndexerParams& p, const GivenLseJob& job) {
  run_stages<T>(p, [&](ScoreRow<T> row) {
    if (job.from_start) row.first_column = 0;
    row.read_target(job.target, job.columns);
    const T lse = row.value_in(job.lse);
    for_each_vector<T>(row.size,
                       [=](auto at) { at.store(row.weights, exp(at.load(row.scores) - lse)); });
    row.write_columns(row.weights, 0, job.softmax, job.columns);
    set_kl_gradient<T>(row, target_mass(row), 1);
  });
}

inline void indexer(const IndexerParams& p, const IndexerJob& any_job) {
  const double per_pair = p.heads * (p.dim + 8.0) * (p.dq ? 3 : 1) + 64 +
                          p.teacher.heads * (p.teacher.dim + 32.0) * p.teacher.pool_size;
  const SerialIfSmall serial(p.batch * (p.queries + 2.0) * (p.columns() + 16) * per_pair / 24);
  const bool wide = p.q.dtype == Dtype::kFloat64;
  std::visit([&](const auto& job) { wide ? run_job<double>(p, job) : run_job<float>(p, job); },
             any_job);
}

}  // namespace fulmen::cpu::FULMEN_ISA
