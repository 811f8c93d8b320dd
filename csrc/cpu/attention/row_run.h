// The rows that attention over ranges of keys works on at once.
//
// A *row* is one query head of one query, counted through a key head's queries. The kernels hold
// all products transposed, with a row in each vector lane, so the softmax needs no sum across
// lanes.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int64_t kRunRows = 64, kGroupRuns = 8, kChunkKeys = 96;

// At most kRunRows neighbouring rows whose ranges overlap. None is empty, and none comes from
// another document, so junk in padding reaches no product.
template <class T>
struct RowRun {
  int64_t batch, count;
  Span keys, shared;  // what some row sees, and what all of them see
  int64_t query[kRunRows], head[kRunRows];
  Span visible[kRunRows];

  Row row_of(const View& x, int64_t i) const { return x.row(batch, query[i], head[i]); }
  // In a [B,Ha,Sq] tensor.
  Row value_of(const View& x, int64_t i) const { return x.row(batch, head[i]).from(query[i]); }

  // The run's part of a chunk. Like the chunk, it begins at an even key.
  Span part_of(Span chunk) const {
    return keys.overlap(chunk).empty() ? Span{} : chunk.overlap({keys.begin / 2 * 2, keys.end});
  }

  bool all_see(Span chunk) const { return chunk.begin >= shared.begin && chunk.end <= shared.end; }

  // Which of a chunk's keys the rows in one vector see.
  struct Lanes {
    Vec<Integer<T>> begin, end;

    FULMEN_INLINE Vec<T> where_seen(Integer<T> key, Vec<T> value, T otherwise) const {
      return (begin <= key) & (key < end) ? value : splat(otherwise);
    }
  };

  Lanes lanes(int64_t first_row, Span chunk) const {
    Lanes lanes{};
    for (int i = 0; i < kLanes<T> && first_row + i < count; ++i) {
      const Span seen = chunk.overlap(visible[first_row + i]);
      lanes.begin[i] = seen.begin - chunk.begin;
      lanes.end[i] = seen.end - chunk.begin;
    }
    return lanes;
  }
};

// Neighbouring runs, which share the copy of each chunk of keys.
template <class T>
struct RunGroup {
  RowRun<T> runs[kGroupRuns];
  int64_t count = 0;

  // Calls body(keys) for each chunk that a run sees, upwards.
  template <class Body>
  void for_each_chunk(Body body) const {
    for (int64_t done = 0, turn = 1;; ++turn) {
      if (turn % 16 == 0) check_interrupt();
      Span left;
      for (int64_t i = 0; i < count; ++i) left = left.hull(runs[i].keys.overlap({done, INT64_MAX}));
      if (left.empty()) return;
      done = std::min(left.end, (left.begin / kChunkKeys + 1) * kChunkKeys);
      body(Span{left.begin / 2 * 2, done});
    }
  }
};

// The runs in a full group: as many as leave each thread a few tasks.
inline int64_t runs_in_a_group(const AttentionParams& p) {
  const int64_t runs = ceil_div(p.queries * p.group(), kRunRows);
  const int64_t most = std::min(runs, runs * p.batch * p.kv_heads / (4 * thread_count()));
  return clamp(most, 1, kGroupRuns);
}

// Cuts `rows` into runs, and calls body(group, whether it is the last) for each `size` of them. An
// empty row is a run of its own, with no keys.
template <class T, class Body>
void for_each_run_group(const AttentionParams& p, int64_t stream, Span rows, int64_t size,
                        Body body) {
  RunGroup<T> group;
  const int64_t batch = stream / p.kv_heads, heads = p.group();
  RowRun<T>* run = nullptr;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Span keys = p.visible(batch, row / heads);
    if (!run || row % kRunRows == 0 || run->keys.overlap(keys).empty()) {
      if (group.count == size) body(group, false), group.count = 0;
      run = &group.runs[group.count++];
      run->batch = batch, run->count = 0, run->keys = run->shared = keys;
    }
    run->keys = run->keys.hull(keys), run->shared = run->shared.overlap(keys);
    run->query[run->count] = row / heads;
    run->head[run->count] = stream % p.kv_heads * heads + row % heads;
    run->visible[run->count++] = keys;
  }
  body(group, true);
}

// Each run's rows of q or of grad_out, as the right operand of a product with keys.
template <class Word>
class PackedRows {
 public:
  PackedRows(const View& x, int64_t dim, int64_t runs)
      : x_(x),
        dim_(dim),
        staging_(kLanes<Word>, padded_words<Word>(dim)),
        strips_(runs * dim, kRunRows) {}

  Strips<Word> of(int64_t number, int thread) const {
    return {strips_.of(thread) + number * dim_ * kRunRows, words_for<Word>(dim_) * kStrip<Word>};
  }

  void pack(const RowRun<Accumulator<Word>>& run, int64_t number, int thread) const {
    pack_columns([&](int64_t i) { return run.row_of(x_, i); }, run.count, run.count, dim_,
                 staging_.of(thread), of(number, thread));
  }

 private:
  View x_;
  int64_t dim_;
  Scratch<Word> staging_, strips_;
};

// Sums of keys or values for each of a run's rows, held as [channel][row].
template <class T>
class RowSums {
 public:
  RowSums(int64_t dim, int64_t runs)
      : dim_(dim),
        width_(round_up(dim, kLanes<T>)),
        sums_(runs * width_, kRunRows),
        rows_(kRunRows, width_) {}

  Matrix<T> of(int64_t number, int thread) const {
    return {sums_.of(thread) + number * width_ * kRunRows, kRunRows};
  }
  void clear(int64_t number, int thread) const {
    fill(of(number, thread).data, dim_ * kRunRows, T{});
  }

  // Writes each row i, times factor(i).
  template <class Factor>
  void write(const RowRun<T>& run, int64_t number, const View& to, int thread,
             Factor factor) const {
    const Matrix<T> rows{rows_.of(thread), width_};
    if (!run.keys.empty()) transpose(of(number, thread), dim_, run.count, rows);
    for (int64_t i = 0; i < run.count; ++i) {
      T* row = rows[i];
      const T by = factor(i);
      if (run.keys.empty()) fill(row, dim_, T{});
      for_each_vector<T>(dim_, [=](auto at) { at.store(row, at.load(row) * by); });
      write_row(row, dim_, run.row_of(to, i));
    }
  }

 private:
  int64_t dim_, width_;
  Scratch<T> sums_, rows_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
