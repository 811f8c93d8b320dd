// The rows that attention over ranges of keys works on at once.
//
// A *row* is one query head of one query, counted through a key head's queries. The kernels hold
// all products transposed, with a row in each vector lane, so the softmax needs no sum across
// lanes.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int64_t kRunRows = 64, kChunkKeys = 96;

// At most kRunRows neighbouring rows whose ranges overlap. None is empty, and none comes from
// another document, so junk in padding reaches no product.
template <class T>
struct RowRun {
  int64_t stream = 0, batch = 0, count = 0;
  Span keys, shared;  // what some row sees, and what all of them see
  int64_t query[kRunRows], head[kRunRows];
  Span visible[kRunRows];
  const uint64_t* listed = nullptr;  // by key, if there are indices: bit i is whether row i has it

  Row row_of(const View& x, int64_t i) const { return x.row(batch, query[i], head[i]); }
  // In a [B,Ha,Sq] tensor.
  Row value_of(const View& x, int64_t i) const { return x.row(batch, head[i]).from(query[i]); }

  // Calls body(keys) for each chunk's part of the run's keys, which begins at an even key.
  template <class Body>
  void for_each_chunk(Body body) const {
    for (int64_t first = keys.begin / 2 * 2, turn = 1; first < keys.end; ++turn) {
      if (turn % 64 == 0) check_interrupt();
      const int64_t end = std::min(keys.end, (first / kChunkKeys + 1) * kChunkKeys);
      body(Span{first, end});
      first = end;
    }
  }

  bool all_see(Span chunk) const {
    return !listed && chunk.begin >= shared.begin && chunk.end <= shared.end;
  }

  // Which of a chunk's keys the rows in one vector see.
  struct Lanes {
    Vec<Integer<T>> begin, end;
    const uint64_t* listed;
    int first_row;

    FULMEN_INLINE Vec<T> where_seen(Integer<T> key, Vec<T> value, T otherwise) const {
      if (listed) {
        return keep_where(listed[key] >> first_row, splat<T>(1)) != 0 ? value : splat(otherwise);
      }
      return (begin <= key) & (key < end) ? value : splat(otherwise);
    }
  };

  Lanes lanes(int64_t first_row, Span chunk) const {
    Lanes lanes{};
    if (listed) {
      lanes.listed = listed + chunk.begin, lanes.first_row = static_cast<int>(first_row);
      return lanes;
    }
    for (int i = 0; i < kLanes<T> && first_row + i < count; ++i) {
      const Span seen = chunk.overlap(visible[first_row + i]);
      lanes.begin[i] = seen.begin - chunk.begin;
      lanes.end[i] = seen.end - chunk.begin;
    }
    return lanes;
  }
};

template <class T>
void mark_listed_keys(const AttentionParams& p, RowRun<T>& run, uint64_t* bits) {
  const int64_t first = run.keys.begin / 2 * 2;
  std::fill(bits + first, bits + run.keys.end, 0);
  for (int64_t i = 0; i < run.count;) {
    const int64_t query = run.query[i];
    uint64_t heads = 0;
    for (; i < run.count && run.query[i] == query; ++i) heads |= uint64_t{1} << i;
    const KeyList listed = p.list(run.batch, query);
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      const int64_t key = listed.key(slot);
      if (key >= first && key < run.keys.end) bits[key] |= heads;
    }
  }
  run.listed = bits;
}

// Cuts `rows` into runs. An empty row is a run of its own, with no keys. With indices, `bits` is
// room for a word for each key.
template <class T, class Body>
void for_each_row_run(const AttentionParams& p, int64_t stream, Span rows, uint64_t* bits,
                      Body work) {
  const auto body = [&](RowRun<T>& run) {
    if (p.indices) mark_listed_keys(p, run, bits);
    work(run);
  };
  RowRun<T> run;
  run.stream = stream, run.batch = stream / p.kv_heads;
  const int64_t group = p.group();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Span keys = p.visible(run.batch, row / group);
    if (run.count > 0 && run.keys.overlap(keys).empty()) body(run), run.count = 0;
    run.keys = run.count > 0 ? run.keys.hull(keys) : keys;
    run.shared = run.count > 0 ? run.shared.overlap(keys) : keys;
    run.query[run.count] = row / group;
    run.head[run.count] = stream % p.kv_heads * group + row % group;
    run.visible[run.count++] = keys;
  }
  body(run);
}

// A run's rows of q or of grad_out, as the right operand of a product with keys.
template <class Word>
class PackedRows {
 public:
  PackedRows(const View& x, int64_t dim)
      : x_(x), dim_(dim), staging_(kLanes<Word>, padded_words<Word>(dim)), strips_(dim, kRunRows) {}

  Strips<Word> pack(const RowRun<Accumulator<Word>>& run, int thread) const {
    const Strips<Word> to{strips_.of(thread), words_for<Word>(dim_) * kStrip<Word>};
    pack_columns([&](int64_t i) { return run.row_of(x_, i); }, run.count, run.count, dim_,
                 staging_.of(thread), to);
    return to;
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
  explicit RowSums(int64_t dim)
      : dim_(dim),
        width_(round_up(dim, kLanes<T>)),
        sums_(width_, kRunRows),
        rows_(kRunRows, width_) {}

  Matrix<T> of(int thread) const { return {sums_.of(thread), kRunRows}; }
  void clear(int thread) const { fill(sums_.of(thread), dim_ * kRunRows, T{}); }

  // Writes each row i, times factor(i).
  template <class Factor>
  void write(const RowRun<T>& run, const View& to, int thread, Factor factor) const {
    const Matrix<T> rows{rows_.of(thread), width_};
    if (!run.keys.empty()) transpose(of(thread), dim_, run.count, rows);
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
