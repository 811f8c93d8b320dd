// Attention over ranges of keys: a run of rows goes through its keys once, with an online softmax.
#pragma once

#include "csrc/cpu/attention/key_chunk.h"
#include "csrc/cpu/simd/math.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class AttentionForward {
  using T = Accumulator<Word>;
  static constexpr int64_t kWidth = kStrip<Word>;

 public:
  AttentionForward(const AttentionParams& p, const KeyTable& table)
      : p_(p),
        table_(table),
        group_runs_(runs_in_a_group(p)),
        k_(p.dim),
        v_(p.value_dim),
        q_(p.q, p.dim, group_runs_),
        out_(p.value_dim, group_runs_),
        logits_(kChunkKeys, kWidth) {}

  void run() const {
    const int64_t rows = p_.queries * p_.group(), step = group_runs_ * kRunRows;
    const int64_t pieces = ceil_div(rows, step);
    run_tasks_in_runs(p_.batch * p_.kv_heads * pieces, [&](int64_t task, int thread) {
      const int64_t stream = task / pieces;
      if (pieces == 1) prefetch_neighbours(p_, stream);
      const int64_t first = (pieces - 1 - task % pieces) * step;  // the longest causal rows first
      for_each_run_group<T>(p_, table_, stream, {first, std::min(rows, first + step)}, group_runs_,
                            [&](const RunGroup<T>& group, bool) { attend(stream, group, thread); });
    });
  }

 private:
  struct Softmax {
    T row_max[kRunRows], row_sum[kRunRows];
  };

  void attend(int64_t stream, const RunGroup<T>& group, int thread) const {
    const auto* band = table_.band_keys(group.runs[0].batch, group.runs[0].query[0]);
    const KeyStream k(p_, p_.k, p_.dim, stream, band), v(p_, p_.v, p_.value_dim, stream, band);
    Softmax soft[kGroupRuns];
    for (int64_t n = 0; n < group.count; ++n) start_rows(group.runs[n], n, soft[n], thread);
    group.for_each_chunk([&](Span chunk) {
      k_.copy(k, chunk, thread);
      const bool is_finite = v_.copy(v, chunk, thread);
      for (int64_t n = 0; n < group.count; ++n) {
        k.prefetch_after(chunk, n, group.count), v.prefetch_after(chunk, n, group.count);
        for (int64_t first = 0; first < group.runs[n].count; first += kWidth) {
          add_keys(group.runs[n], n, first, chunk, is_finite, soft[n], thread);
        }
      }
    });
    for (int64_t n = 0; n < group.count; ++n) finish_rows(group.runs[n], n, soft[n], thread);
  }

  void finish_rows(const RowRun<T>& run, int64_t number, Softmax& soft, int thread) const {
    // A row whose logits are all -inf becomes NaN, as a softmax makes it.
    const T for_no_mass = run.keys.empty() ? 0 : kInfinity<T>;
    for (int64_t i = 0; i < run.count; i += kLanes<T>) {
      const Vec<T> sum = load(soft.row_sum + i);
      store(soft.row_max + i, load(soft.row_max + i) + log(sum));
      store(soft.row_sum + i, sum == 0 ? splat(for_no_mass) : 1 / sum);
    }
    const auto lse = run.values_in(p_.lse);
    for (int64_t i = 0; i < run.count; ++i) *reinterpret_cast<T*>(lse(i).data) = soft.row_max[i];
    out_.write(run, number, p_.out, thread, soft.row_sum);
  }

  void start_rows(const RowRun<T>& run, int64_t number, Softmax& soft, int thread) const {
    fill(soft.row_max, kRunRows, -kInfinity<T>), fill(soft.row_sum, kRunRows, T{});
    for (int64_t i = 0; i < run.count && p_.sink; ++i) {
      soft.row_max[i] = read_value<T>(p_.sink.row(), run.head[i]);
      soft.row_sum[i] = std::isfinite(soft.row_max[i]) ? 1 : std::exp(soft.row_max[i]);
    }
    if (!run.keys.empty()) q_.pack(run, number, thread);
  }

  // For the strip of a run's rows that begins at `first`.
  void add_keys(const RowRun<T>& run, int64_t number, int64_t first, Span chunk, bool is_finite,
                Softmax& soft, int thread) const {
    const int64_t rows = std::min(kWidth, run.count - first);
    const Span all = run.keys_of({first, first + rows}), keys = part_of(chunk, all);
    if (keys.empty()) return;
    const int64_t first_key = keys.begin - chunk.begin;
    const bool has_sums = all.begin < keys.begin;
    const Matrix<T> logits{logits_.of(thread), kWidth}, out = out_.of(number, thread);
    multiply<Word>(keys.size(), rows, words_for<Word>(p_.dim), k_.from(first_key, thread),
                   q_.of(number, first, thread), logits, false);
    // A value that is not finite shows in the rows that see it, through its logit.
    for (int64_t key = 0; key < keys.size() && !is_finite; ++key) {
      if (!v_.is_finite(first_key + key, thread)) fill<T>(logits[key], kWidth, NAN);
    }
    for (int64_t row = first; row < first + rows; row += kLanes<T>) {
      run.with_lanes(row, keys, [&](auto lanes) {
        const Vec<T> shrink = weigh(lanes, keys.size(), logits.at(0, row - first), soft, row);
        const auto is_row = lane_numbers<T>() < static_cast<Integer<T>>(run.count - row);
        uint64_t changed = has_sums ? bits_above(is_row ? 1 - shrink : Vec<T>{}, 0) : 0;
        for (; changed; changed &= changed - 1) {
          const int lane = __builtin_ctzll(changed);
          T* sums = out[row + lane];
          for (int64_t d = 0, dim = p_.value_dim; d < dim; d += kLanes<T>) {
            store(sums + d, load(sums + d) * shrink[lane]);
          }
        }
      });
    }
    const Left<Word> weights(reinterpret_cast<Word*>(logits.data), 1, kWidth);
    multiply(rows, p_.value_dim, words_for<Word>(keys.size()), weights, v_.from(first_key, thread),
             out.at(first, 0), has_sums);
  }

  // For one vector of rows: turns the products into weights, in place and as words. Returns what
  // brings the sums so far to the new maximum.
  template <class Lanes>
  Vec<T> weigh(Lanes lanes, int64_t count, Matrix<T> logits, Softmax& soft, int64_t row) const {
    const T scale = static_cast<T>(p_.scale);
    const Vec<T> before = load(soft.row_max + row);
    Vec<T> highest = before, other = before;  // in turns, so that neither is waited for
    for (int64_t key = 0; key < count; ++key) {
      const Vec<T> product = rounded_product(load(logits[key]), scale);
      const Vec<T> logit = lanes.where_seen(key, product, -kInfinity<T>);
      store(logits[key], logit);
      const Vec<T> higher = max(logit, highest);
      highest = other, other = higher;
    }
    const Vec<T> row_max = max(other, highest), base = finite_or_zero(row_max);

    Vec<T> sum{};
    for (int64_t key = 0; key < count; key += kPerWord<Word>) {
      Vec<T> weights[kPerWord<Word>] = {};
      FULMEN_UNROLL
      for (int part = 0; part < kPerWord<Word>; ++part) {
        if (part > 0 && key + part == count) break;
        sum += weights[part] = exp(load(logits[key + part]) - base);
      }
      store(logits[key / kPerWord<Word>], join_words<Word>(weights));
    }

    const Vec<T> shrink = exp(before - base);
    store(soft.row_max + row, row_max);
    store(soft.row_sum + row, load(soft.row_sum + row) * shrink + sum);
    return shrink;
  }

  const AttentionParams& p_;
  const KeyTable& table_;
  int64_t group_runs_;
  KeyRows<Word> k_;
  FiniteKeys<Word> v_;
  PackedRows<Word> q_;
  RowSums<T> out_;
  Scratch<T> logits_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
