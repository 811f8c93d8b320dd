// The backward pass of attention over ranges of keys. With P = exp(scale · q·k - lse) and
// delta = out · grad_out - grad_lse, the logits' gradient is P · (grad_out · v - delta).
//
// In fp32 the rounding of `out` and `lse` would be most of the error, where logits are large or
// values lie far from 0. So a first sweep over the keys corrects each row's delta and sum of P.
#pragma once

#include "csrc/cpu/attention/kept_products.h"
#include "csrc/cpu/attention/key_chunk.h"
#include "csrc/cpu/attention/ordered_sums.h"
#include "csrc/cpu/simd/math.h"
#include "csrc/cpu/sparse/key_sums.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class AttentionBackward {
  using T = Accumulator<Word>;
  static constexpr int64_t kWidth = kStrip<Word>, kRunWords = kRunRows / kPerWord<Word>;
  static constexpr int64_t kFewKeys = 32;
  // A whole run is then one strip, which serves as a left operand as it is.
  static constexpr bool kOneLayout = kWidth == kRunRows && kPerWord<Word> == 1;

 public:
  AttentionBackward(const AttentionParams& p, const KeyTable& table)
      : p_(p),
        table_(table),
        streams_(p.batch * p.kv_heads),
        rows_per_stream_(p.queries * p.group()),
        group_runs_(runs_in_a_group(p)),
        refines_(p.q.dtype == Dtype::kFloat32),
        tasks_(ceil_div(rows_per_stream_, group_runs_ * kRunRows)),
        // With streams enough, a thread keeps a whole one in its cache.
        is_shared_(tasks_ > 1 && streams_ < 4 * thread_count() && streams_ % thread_count() != 0),
        order_(is_shared_ ? streams_ * tasks_ : 0, [&](int64_t task) { return keys_of(task); }),
        k_(p.dim),
        v_(p.value_dim),
        finite_k_(p.dim),
        q_(p.q, p.dim, group_runs_),
        grad_out_(p.grad_out, p.value_dim, group_runs_),
        dq_(p.dim, group_runs_),
        dk_(p.dk, p.batch, p.keys, p.kv_heads, p.dim, slots(), p.keys),
        dv_(p.dv, p.batch, p.keys, p.kv_heads, p.value_dim, slots(), p.keys),
        products_(2 * kChunkKeys, kWidth),
        rows_(2, p.value_dim),
        kept_(refines_ ? group_runs_ * (kRunRows / kWidth) * (p.keys / kChunkKeys + 2) : 0,
              2 * std::min(kChunkKeys, p.keys + 1) * kWidth),
        by_key_(2 * kChunkKeys, kRunWords),
        q_down_(group_runs_ * kRunWords, round_up(p.dim, kWidth)),
        grad_out_down_(group_runs_ * kRunWords, round_up(p.value_dim, kWidth)) {}

  void run() const {
    const auto write = [&](int64_t slot, int64_t stream) {
      dk_.write(slot, stream), dv_.write(slot, stream);
    };
    if (is_shared_) {
      run_tasks_in_order(streams_ * tasks_,
                         [&](int64_t task, int thread) { run_task(task, thread); });
      for (int64_t stream = 0; stream < streams_; ++stream) write(stream, stream);
      return;
    }
    run_tasks_in_runs(streams_, [&](int64_t stream, int thread) {
      prefetch_neighbours(p_, stream);
      for (int64_t i = 0; i < tasks_; ++i) run_task(stream * tasks_ + i, thread);
      write(thread, stream);
    });
  }

 private:
  using Kept = typename KeptProducts<T>::Sweep;

  struct Sources {
    KeyStream k, v;
  };

  // P is exp(logit - lse) · share.
  struct Softmax {
    T lse[kRunRows], share[kRunRows], delta[kRunRows];
  };

  // Over a row's keys: P, and P · (grad_out · v - delta).
  struct Residuals {
    T weights[kRunRows], gradients[kRunRows];
  };

  int64_t slots() const { return is_shared_ ? streams_ : thread_count(); }

  Span rows_of(int64_t task) const {
    const int64_t first = task % tasks_ * group_runs_ * kRunRows;
    return {first, std::min(rows_per_stream_, first + group_runs_ * kRunRows)};
  }

  Span keys_of(int64_t task) const {
    const int64_t stream = task / tasks_;
    const Span rows = rows_of(task);
    Span keys;
    for (int64_t t = rows.begin / p_.group(); t * p_.group() < rows.end; ++t) {
      keys = keys.hull(table_.of(stream / p_.kv_heads, t).keys);
    }
    return keys;
  }

  void run_task(int64_t task, int thread) const {
    if (task % tasks_ > 0) check_interrupt();
    for_each_run_group<T>(
        p_, table_, task / tasks_, rows_of(task), group_runs_,
        [&](const RunGroup<T>& group, bool is_last) { run_group(group, task, is_last, thread); });
    if (is_shared_) order_.pass(task, INT64_MAX);
  }

  // Unless the group is the task's last, another may come back to lower keys.
  void run_group(const RunGroup<T>& group, int64_t task, bool is_last, int thread) const {
    Softmax soft[kGroupRuns];
    for (int64_t n = 0; n < group.count; ++n) {
      const RowRun<T>& run = group.runs[n];
      if (!run.keys.empty()) {
        pack_down(run.rows_in(p_.q), run.count, p_.dim, down(q_down_, p_.dim, n, thread));
        pack_down(run.rows_in(p_.grad_out), run.count, p_.value_dim,
                  down(grad_out_down_, p_.value_dim, n, thread));
        q_.pack(run, n, thread), grad_out_.pack(run, n, thread);
      }
      start_rows(run, soft[n], thread);
    }
    const int64_t stream = task / tasks_;
    const Sources from{{p_, p_.k, p_.dim, stream}, {p_, p_.v, p_.value_dim, stream}};
    if (refines_) refine(group, from, soft, thread);
    Kept kept = kept_.sweep(thread);
    group.for_each_chunk([&](Span chunk) {
      finite_k_.copy(from.k, chunk, thread);
      if (!kept.has(group.count * (kRunRows / kWidth))) copy(from, chunk, thread);
      for_each_run(group, from, chunk, [&](int64_t n) {
        add_keys(group.runs[n], n, chunk, soft[n], kept, task, thread);
      });
      if (is_last && is_shared_) order_.pass(task, chunk.end);
    });
    for (int64_t n = 0; n < group.count; ++n) {
      if (p_.sink) write_sink_gradient(group.runs[n], soft[n]);
      dq_.write(group.runs[n], n, p_.dq, thread, nullptr);
    }
  }

  void copy(const Sources& from, Span chunk, int thread) const {
    k_.copy(from.k, chunk, thread), v_.copy(from.v, chunk, thread);
  }

  // Calls body(number) for each run that sees some of the chunk.
  template <class Body>
  void for_each_run(const RunGroup<T>& group, const Sources& from, Span chunk, Body body) const {
    for (int64_t n = 0; n < group.count; ++n) {
      from.k.prefetch_after(chunk, n, group.count), from.v.prefetch_after(chunk, n, group.count);
      if (!part_of(chunk, group.runs[n].keys).empty()) body(n);
    }
  }

  T grad_lse(const RowRun<T>& run, int64_t i) const {
    return p_.grad_lse ? read_value<T>(run.values_in(p_.grad_lse)(i), 0) : 0;
  }

  T sink_weight(const RowRun<T>& run, int64_t i, const Softmax& soft) const {
    const T sink = p_.sink ? read_value<T>(p_.sink.row(), run.head[i]) : -kInfinity<T>;
    return sink == -kInfinity<T> ? 0 : std::exp(sink - soft.lse[i]) * soft.share[i];
  }

  void write_sink_gradient(const RowRun<T>& run, const Softmax& soft) const {
    for (int64_t i = 0; i < run.count; ++i) {
      const T weight = sink_weight(run, i, soft),
              d_sink = weight == 0 ? 0 : -weight * soft.delta[i];
      write_value(d_sink, run.values_in(p_.dsink)(i), 0);
    }
  }

  void start_rows(const RowRun<T>& run, Softmax& soft, int thread) const {
    soft = {};
    const auto lse = run.values_in(p_.lse), out = run.rows_in(p_.out);
    for (int64_t i = 0; i < run.count; ++i) {
      soft.lse[i] = read_value<T>(lse(i), 0), soft.share[i] = 1, soft.delta[i] = -grad_lse(run, i);
    }
    // For few keys, the first sweep finds delta as accurately from nothing.
    if (run.keys.size() <= (refines_ ? kFewKeys : 0)) return;
    T *own = rows_.of(thread), *grad = own + p_.value_dim;
    for (int64_t i = 0, dim = p_.value_dim; i < run.count; ++i) {
      if (i + kRowsAhead < run.count) prefetch_row(out(i + kRowsAhead), dim);
      read_row(out(i), dim, own), read_row(run.rows_in(p_.grad_out)(i), dim, grad);
      soft.delta[i] += sum_over<T>(dim, [=](auto at) { return at.load(own) * at.load(grad); });
    }
  }

  static Strips<Word> down(const Scratch<Word>& memory, int64_t dim, int64_t number, int thread) {
    return {memory.of(thread) + number * kRunWords * round_up(dim, kWidth), kRunWords * kWidth};
  }

  // [key][row]: q·k, then P; and grad_out·v, then the gradient of q·k.
  template <class Value>
  struct Pair {
    Matrix<Value> weights, gradients;

    Pair(Value* memory, int64_t width, int64_t keys = kChunkKeys)
        : weights{memory, width}, gradients{memory + keys * width, width} {}
  };

  // Some of a run's rows, and the keys of a chunk that they see.
  struct Strip {
    Span rows, keys;
    bool has_sums;  // of earlier keys
  };

  template <class Body>
  static void for_each_strip(const RowRun<T>& run, Span chunk, Body body) {
    for (int64_t first = 0; first < run.count; first += kWidth) {
      const Span rows{first, std::min(run.count, first + kWidth)}, all = run.keys_of(rows);
      const Span keys = part_of(chunk, all);
      body(Strip{rows, keys, all.begin < keys.begin});
    }
  }

  // q·k and grad_out·v.
  void multiply_strip(int64_t number, Strip strip, Span chunk, Pair<T> to, int thread) const {
    const Span rows = strip.rows, keys = strip.keys;
    const int64_t first_key = keys.begin - chunk.begin;
    multiply<Word>(keys.size(), rows.size(), words_for<Word>(p_.dim), k_.from(first_key, thread),
                   q_.of(number, rows.begin, thread), to.weights, false);
    multiply<Word>(keys.size(), rows.size(), words_for<Word>(p_.value_dim),
                   v_.from(first_key, thread), grad_out_.of(number, rows.begin, thread),
                   to.gradients, false);
  }

  void refine(const RunGroup<T>& group, const Sources& from, Softmax* soft, int thread) const {
    Residuals sums[kGroupRuns];
    std::fill_n(sums, group.count, Residuals{});
    Kept kept = kept_.sweep(thread);
    group.for_each_chunk([&](Span chunk) {
      copy(from, chunk, thread);
      for_each_run(group, from, chunk, [&](int64_t n) {
        for_each_strip(group.runs[n], chunk, [&](Strip strip) {
          if (strip.keys.empty()) return;
          T* const slot = kept.next();
          const Pair<T> products(slot ? slot : products_.of(thread), kWidth, strip.keys.size());
          multiply_strip(n, strip, chunk, products, thread);
          for (int64_t row = strip.rows.begin; row < strip.rows.end; row += kLanes<T>) {
            group.runs[n].with_lanes(row, strip.keys, [&](auto lanes) {
              add_residuals(lanes, row, strip.keys.size(), soft[n], products, sums[n]);
            });
          }
        });
      });
    });
    for (int64_t n = 0; n < group.count; ++n) {
      const RowRun<T>& run = group.runs[n];
      for (int64_t i = 0; i < run.count && !run.keys.empty(); ++i) {
        const T sink = sink_weight(run, i, soft[n]);
        T &share = soft[n].share[i], &delta = soft[n].delta[i];
        share = 1 / (sums[n].weights[i] + sink);
        delta += (sums[n].gradients[i] - sink * delta) * share - grad_lse(run, i);
      }
    }
  }

  // For one vector of rows.
  template <class Lanes>
  void add_residuals(Lanes lanes, int64_t row, int64_t count, const Softmax& soft, Pair<T> strip,
                     Residuals& sums) const {
    const T scale = static_cast<T>(p_.scale);
    const Vec<T> lse = load(soft.lse + row), delta = load(soft.delta + row);
    Vec<T> weights{}, gradients{};
    for (int64_t key = 0, column = row % kWidth; key < count; ++key) {
      const Vec<T> weight = exponential(lanes, key, strip.weights[key] + column, scale, lse);
      // Not fused, or a row's bits would depend on the rows beside it.
      const Vec<T> gradient = rounded_product(weight, load(strip.gradients[key] + column) - delta);
      store(strip.weights[key] + column, weight);
      weights += weight, gradients += lanes.where_seen(key, gradient, 0);
    }
    store(sums.weights + row, load(sums.weights + row) + weights);
    store(sums.gradients + row, load(sums.gradients + row) + gradients);
  }

  template <class Lanes>
  FULMEN_INLINE static Vec<T> exponential(Lanes lanes, int64_t key, const T* products, T scale,
                                          Vec<T> lse) {
    return lanes.where_seen(key, exp(rounded_product(load(products), scale) - lse), 0);
  }

  void add_keys(const RowRun<T>& run, int64_t number, Span chunk, const Softmax& soft, Kept& kept,
                int64_t task, int thread) const {
    const Span keys = part_of(chunk, run.keys);
    const Pair<T> own(products_.of(thread), kWidth);
    const Pair<Word> whole(
        kOneLayout ? reinterpret_cast<Word*>(products_.of(thread)) : by_key_.of(thread), kRunWords);
    for_each_strip(run, chunk, [&](Strip strip) {
      // The products over the whole run need zeros for the keys that this strip leaves out.
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        if (key == strip.keys.begin && !strip.keys.empty()) key = strip.keys.end;
        if (key == keys.end) break;
        const int64_t first = strip.rows.begin / kPerWord<Word>, count = kWidth / kPerWord<Word>;
        fill(whole.weights[key - keys.begin] + first, count, Word{});
        fill(whole.gradients[key - keys.begin] + first, count, Word{});
      }
      if (strip.keys.empty()) return;
      T* const slot = kept.next();
      const Pair<T> from = slot ? Pair<T>(slot, kWidth, strip.keys.size()) : own;
      if (!slot) multiply_strip(number, strip, chunk, own, thread);
      Pair<Word> part = whole;
      part.weights = whole.weights.at(strip.keys.begin - keys.begin, 0);
      part.gradients = whole.gradients.at(strip.keys.begin - keys.begin, 0);
      for (int64_t row = strip.rows.begin; row < strip.rows.end; row += kLanes<T>) {
        run.with_lanes(row, strip.keys, [&](auto lanes) {
          slot ? weigh<true>(lanes, row, strip.keys.size(), soft, from, own, part)
               : weigh<false>(lanes, row, strip.keys.size(), soft, from, own, part);
        });
      }
      const Left<Word> gradients(reinterpret_cast<Word*>(own.gradients.data), 1, kWidth);
      multiply(strip.rows.size(), p_.dim, words_for<Word>(strip.keys.size()), gradients,
               finite_k_.from(strip.keys.begin - chunk.begin, thread),
               dq_.of(number, thread).at(strip.rows.begin, 0), strip.has_sums);
    });
    // The keys may begin one early, and a NaN in q must not reach another document's key.
    const Span seen = keys.overlap(run.keys);
    const int64_t skip = seen.begin - keys.begin, depth = words_for<Word>(run.count);
    const int64_t stream = task / tasks_, slot = is_shared_ ? stream : thread;
    if (is_shared_) order_.wait(stream * tasks_, task, seen, thread);
    multiply<Word>(seen.size(), p_.dim, depth, whole.gradients.at(skip, 0),
                   down(q_down_, p_.dim, number, thread), dk_.of(slot).of(seen), true);
    // Without dv, the values are the keys' first channels. Their last vector is padded with zeros.
    multiply<Word>(seen.size(), p_.value_dim, depth, whole.weights.at(skip, 0),
                   down(grad_out_down_, p_.value_dim, number, thread),
                   (p_.dv ? dv_ : dk_).of(slot).of(seen), true);
  }

  // For one vector of rows. The strip's gradients become words. It may be `from` itself. A strip
  // that was `Kept` holds its exponentials already.
  template <bool IsKept, class Lanes>
  void weigh(Lanes lanes, int64_t row, int64_t count, const Softmax& soft, Pair<T> from,
             Pair<T> strip, Pair<Word> whole) const {
    const T scale = static_cast<T>(p_.scale);
    const int64_t column = row % kWidth;
    const Vec<T> lse = load(soft.lse + row), delta = load(soft.delta + row);
    const Vec<T> share = load(soft.share + row);
    const auto put = [=](Word* to, Vec<T> values) {
      auto* elements = reinterpret_cast<Element<Word>*>(to) + row;
      if constexpr (kPerWord<Word> == 2) return store_float_as(elements, values);
      store(elements, values);
    };
    for (int64_t first = 0; first < count; first += kPerWord<Word>) {
      Vec<T> gradients[kPerWord<Word>] = {};
      FULMEN_UNROLL
      for (int part = 0; part < kPerWord<Word>; ++part) {
        const int64_t key = first + part;
        if (key == count) break;
        const T* products = from.weights[key] + column;
        const Vec<T> weight =
            IsKept ? load(products) : exponential(AllSeen<T>{}, key, products, scale, lse);
        const Vec<T> shared = weight * share;
        gradients[part] =
            lanes.where_seen(key, shared * (load(from.gradients[key] + column) - delta) * scale, 0);
        put(whole.weights[key], lanes.where_seen(key, shared, 0));
        if constexpr (!kOneLayout) put(whole.gradients[key], gradients[part]);
      }
      store(strip.gradients[first / kPerWord<Word>] + column, join_words<Word>(gradients));
    }
  }

  const AttentionParams& p_;
  const KeyTable& table_;
  int64_t streams_, rows_per_stream_, group_runs_;
  bool refines_;
  int64_t tasks_;   // in a stream
  bool is_shared_;  // whether a stream's tasks may go to several threads
  OrderedSums order_;
  KeyRows<Word> k_, v_;
  FiniteKeys<Word> finite_k_;
  PackedRows<Word> q_, grad_out_;
  RowSums<T> dq_;
  KeySums<T> dk_, dv_;
  Scratch<T> products_, rows_;
  KeptProducts<T> kept_;
  Scratch<Word> by_key_, q_down_, grad_out_down_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
