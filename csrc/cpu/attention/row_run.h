// The rows that attention over ranges of keys works on at once.
//
// A *row* is one query head of one query, counted through a key head's queries. The kernels hold
// the logits transposed, with a row in each vector lane, so the softmax needs no sum across lanes.
#pragma once

#include "csrc/cpu/attention/key_table.h"
#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int64_t kRunRows = 64, kGroupRuns = 8, kChunkKeys = 96;

// Which of a chunk's keys the rows in one vector see: all, a range each, or those in a KeyTable.
template <class T>
struct AllSeen {
  FULMEN_INLINE Vec<T> where_seen(int64_t, Vec<T> value, T) const { return value; }
};

template <class T>
struct SeenRanges {
  Vec<Integer<T>> begin, end;

  FULMEN_INLINE Vec<T> where_seen(Integer<T> key, Vec<T> value, T otherwise) const {
    return ((begin <= key) & (key < end)) ? value : splat(otherwise);
  }
};

template <class T>
struct SeenBits {
  const char* words;
  Vec<Integer<T>> bits;

  FULMEN_INLINE Vec<T> where_seen(int64_t key, Vec<T> value, T otherwise) const {
    const auto word = splat_at(reinterpret_cast<const Integer<T>*>(words + key * sizeof(uint64_t)));
    return (word & bits) == 0 ? splat(otherwise) : value;
  }
};

// At most kRunRows neighbouring rows whose ranges overlap. None is empty, and none comes from
// another document, so junk in padding reaches no product.
template <class T>
struct RowRun {
  int64_t batch, count;
  Span keys, shared;       // what some row sees, and what all of them see
  const uint64_t* listed;  // the KeyTable's words for its queries, if there is one
  Integer<T> query[kRunRows], head[kRunRows], begin[kRunRows], end[kRunRows];

  auto spaced(Row first, int64_t per_query, int64_t per_head) const {
    per_query *= size_of(first.dtype), per_head *= size_of(first.dtype);
    return [=, this](int64_t i) {
      return Row{first.data + query[i] * per_query + head[i] * per_head, first.dtype, first.stride};
    };
  }

  // A function from i to row i of a [B,Sq,Ha,dim] tensor.
  auto rows_in(const View& x) const { return spaced(x.row(batch), x.leading[1], x.leading[2]); }
  // The same for its value in a [B,Ha,Sq] tensor.
  auto values_in(const View& x) const { return spaced(x.row(batch), x.stride, x.leading[1]); }

  // What some of its rows see.
  Span keys_of(Span rows) const {
    if (rows.size() == count) return keys;
    return {*std::min_element(begin + rows.begin, begin + rows.end),
            *std::max_element(end + rows.begin, end + rows.end)};
  }

  // Calls body with one of the three types above, for the vector that begins at `row`. Its lanes
  // past the last row see nothing.
  template <class Body>
  FULMEN_INLINE void with_lanes(int64_t row, Span part, Body body) const {
    const bool all_see = part.begin >= shared.begin && part.end <= shared.end;
    if (all_see && row + kLanes<T> <= count) return body(AllSeen<T>{});
    const auto is_row = lane_numbers<T>() < static_cast<Integer<T>>(count - row);
    if (listed) {
      const Integer<T> byte = query[row] % 64 / 8;
      const auto places = ((load(query + row) & 63) - 8 * byte) & is_row;
      return body(SeenBits<T>{reinterpret_cast<const char*>(listed + part.begin) + byte,
                              (1 << places) & is_row});
    }
    const auto first = static_cast<Integer<T>>(part.begin);
    body(SeenRanges<T>{(load(begin + row) & is_row) - first, (load(end + row) & is_row) - first});
  }
};

// The part of a chunk that holds these keys. Like the chunk, it begins at an even key.
inline Span part_of(Span chunk, Span keys) {
  return keys.overlap(chunk).empty() ? Span{} : chunk.overlap({keys.begin / 2 * 2, keys.end});
}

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

// The runs in a full group: as many as leave each thread a few tasks. Few keys are soon copied
// again, and fewer runs then stay nearer the core.
inline int64_t runs_in_a_group(const AttentionParams& p) {
  const int64_t runs = ceil_div(p.queries * p.group(), kRunRows), threads = thread_count();
  const int64_t most = threads == 1 ? runs : runs * p.batch * p.kv_heads / (4 * threads);
  return clamp(std::min({runs, most, p.keys / kRunRows}), 1, kGroupRuns);
}

// Cuts `rows` into runs, and calls body(group, whether it is the last) for each `size` of them. An
// empty row is a run of its own, with no keys.
template <class T, class Body>
void for_each_run_group(const AttentionParams& p, const KeyTable& table, int64_t stream, Span rows,
                        int64_t size, Body body) {
  RunGroup<T> group;
  const int64_t batch = stream / p.kv_heads, heads = p.group();
  const int64_t first_head = stream % p.kv_heads * heads;
  RowRun<T>* run = nullptr;
  Span keys, shared;  // the run's
  // A query's rows at a time, as far as they fit the run.
  for (int64_t row = rows.begin, t = row / heads, h = row % heads; row < rows.end;) {
    const KeyTable::Query own = table.of(batch, t);
    if (!run || row % kRunRows == 0 || keys.overlap(own.keys).empty()) {
      const bool starts_band = run && h == 0 && table.starts_band(t);
      if (group.count == size || starts_band) body(group, false), group.count = 0;
      run = &group.runs[group.count++];
      run->batch = batch, run->count = 0, run->listed = table.words(batch, t);
      keys = shared = own.keys;
    }
    run->keys = keys = keys.hull(own.keys);
    run->shared = shared = own.has_gaps ? Span{} : shared.overlap(own.keys);
    int64_t i = run->count;
    do {
      run->query[i] = t, run->head[i] = first_head + h;
      run->begin[i] = own.keys.begin, run->end[i] = own.keys.end;
      ++i, ++h, ++row;
    } while (h < heads && row < rows.end && row % kRunRows != 0);
    run->count = i;
    if (h == heads) h = 0, ++t;
  }
  body(group, true);
}

// Each run's rows of q or of grad_out, as the right operand of a product with keys.
template <class Word>
class PackedRows {
 public:
  PackedRows(const View& x, int64_t dim, int64_t runs)
      : x_(x), dim_(dim), strips_(runs * dim, kRunRows) {}

  // From that row of the run on.
  Strips<Word> of(int64_t number, int64_t row, int thread) const {
    return {strips_.of(thread) + number * dim_ * kRunRows + row * words_for<Word>(dim_),
            words_for<Word>(dim_) * kStrip<Word>};
  }

  void pack(const RowRun<Accumulator<Word>>& run, int64_t number, int thread) const {
    pack_columns(run.rows_in(x_), run.count, dim_, of(number, 0, thread));
  }

 private:
  View x_;
  int64_t dim_;
  Scratch<Word> strips_;
};

// Sums of keys or values for each of a run's rows.
template <class T>
class RowSums {
 public:
  RowSums(int64_t dim, int64_t runs)
      : dim_(dim), stride_(spaced_stride<T>(dim)), sums_(runs * kRunRows, stride_) {}

  Matrix<T> of(int64_t number, int thread) const {
    return {sums_.of(thread) + number * kRunRows * stride_, stride_};
  }

  // Writes each row i, times factors[i].
  void write(const RowRun<T>& run, int64_t number, const View& to, int thread,
             const T* factors) const {
    const Matrix<T> sums = of(number, thread);
    if (run.keys.empty()) fill(sums.data, run.count * stride_, T{});
    with_vectors<T>(to.row(), [&, rows = run.rows_in(to), dim = dim_]<class E>(E*) {
      for (int64_t i = 0, count = run.count; i < count; ++i) {
        E* row = reinterpret_cast<E*>(rows(i).data);
        const T *own = sums[i], by = factors ? factors[i] : 1;
        for_each_vector<T>(dim, [=](auto at) { at.store(row, at.load(own) * by); });
      }
    });
  }

 private:
  int64_t dim_, stride_;
  Scratch<T> sums_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
