// The indexer's stages over selected keys, a tile of queries at a time. No two queries share a
// product, so each head's q·k is kept, and the gradients come from d(q·k) = dI · w · f′(q·k).
// It also serves the gradients of single queries over ranges.
#pragma once

#include "csrc/cpu/indexer/score_function.h"
#include "csrc/cpu/indexer/score_row.h"
#include "csrc/cpu/indexer/teacher_row.h"
#include "csrc/cpu/sparse/products.h"
#include "csrc/cpu/sparse/scatter.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word, class TeacherWord>
class SparseIndexer {
  using T = Accumulator<Word>;

 public:
  SparseIndexer(const IndexerParams& p, RowWork<T> job)
      : p_(p),
        group_(p.teacher.group_size()),
        columns_(longest_list(p)),
        tokens_(columns_ * p.teacher.pool_size),
        shape_(p.teacher.q ? TileShape(p, p.batch, group_, p.teacher.dim * sizeof(T), query_bytes())
                           : TileShape()),
        tile_(shape_.queries),
        schedule_(p.batch, p.queries, tile_, p.dq ? query_bytes() : 0),
        job_(job),
        selections_(std::max<int64_t>(schedule_.places, thread_count()), shape_, columns_,
                    bool(p.indices)),
        listed_tokens_(p.teacher.pool_size > 1 ? thread_count() : 0, shape_, tokens_, false),
        products_({}, 1, p.heads, p.dim),
        teacher_products_(shape_, tile_, group_, p.teacher.dim),
        per_head_(schedule_.places, p.dq ? tile_ : 1, p.heads, columns_),
        logits_(thread_count(), tile_, group_, tokens_),
        mass_(thread_count(), tile_, 1, tokens_),
        per_key_(thread_count(), 1, 2, columns_),
        teacher_rows_{thread_count(), tile_},
        weights_(1, p.heads),
        shared_mass_{p.teacher.group ? p.batch : 0, p.queries, tokens_},
        scatter_(p.dq ? schedule_.places : 0, tile_, 1, p.heads, p.dim),
        dk_(p.dk, p.batch, p.keys, 1, p.dim, schedule_.slots, 1.0 * p.queries * columns_) {}

  void run() const {
    if (p_.teacher.group) find_shared_teacher();
    const Span columns{0, round_up(p_.dim, kLanes<T>)};
    schedule_.run([&](auto... tile) { run_tile(tile...); },
                  [&](int64_t slot, int64_t place, Owner owner) {
                    scatter_.add(place, owner, {{0, 1}, columns, dk_.of(slot)});
                  },
                  [&](int64_t slot, int64_t b) { dk_.write(slot, b); });
  }

 private:
  double query_bytes() const {
    return 8.0 * columns_ + (group_ + 1.0) * tokens_ * sizeof(T) +
           Scatter<Word>::query_bytes(p_.heads, p_.dim, columns_);
  }

  Matrix<T> shared_mass(int64_t b, int64_t t) const {
    return {shared_mass_.data() + (b * p_.queries + t) * tokens_, tokens_};
  }

  // Only the teacher's keys are many enough to be worth a sweep.
  void run_tile(int64_t b, Span queries, int64_t place, int thread) const {
    const QueryTile tile = selections_.find(p_, b, queries, place);
    const Matrix<T> mass =
        p_.teacher.group ? shared_mass(b, queries.begin) : mass_.of(thread).values;
    if (p_.teacher.q && !p_.teacher.group) {
      find_teacher(b, queries.begin, tile, mass, &teacher_rows_[thread * tile_], thread);
    }
    const SlotValues<T> products = per_head_.of(place);
    for (int64_t i = 0; i < tile.count; ++i) {
      if (i % 8 == 7) check_interrupt();
      const SlotValues<T> own{products.of(p_.dq ? i : 0), p_.heads};
      run_query(b, queries.begin + i, tile.chosen[i], own, mass[i], thread);
    }
    if (p_.dq) scatter_.prepare(place, 0, tile, products, heads_of(p_.q, b, queries.begin));
  }

  Heads heads_of(const View& x, int64_t b, int64_t t) const {
    return {x, b, t, {0, p_.heads}, p_.dim};
  }

  // With gradients, it leaves d(q·k) in `products`.
  void run_query(int64_t b, int64_t t, const Selection& chosen, SlotValues<T> products, T* mass,
                 int thread) const {
    const QueryTile alone{&chosen, 1};
    const KeyHead k{p_.k, 0, p_.dim};
    const ScoreFunction<T> f(p_);
    T *weights = weights_.of(thread), *scores = per_key_.of(thread).values[0];
    read_row(p_.w.row(b, t), p_.heads, weights);
    products_.qk(alone, heads_of(p_.q, b, t), k, products, thread);
    fill(scores, chosen.size, T{});
    for (int64_t h = 0; h < p_.heads; ++h) {
      const T *row = products.values[h], weight = weights[h];
      for_each_vector<T>(chosen.size, [=](auto at) {
        at.store(scores, at.load(scores) + weight * f(at.load(row)));
      });
    }

    job_({b, t, chosen.size, p_.indices ? 0 : p_.visible(b, t).begin, chosen.slots, scores,
          pooled(p_.teacher, mass, chosen.size), per_key_.of(thread).values[1]});
    if (!p_.dq) return;
    for (int64_t h = 0; h < p_.heads; ++h) {
      T* row = products.values[h];
      const T weight = weights[h];
      weights[h] = sum_over<T>(chosen.size, [=](auto at) {
        const Vec<T> product = at.load(row), gradient = at.load(scores);
        at.store(row, f.backward(product, gradient * weight));
        return f.backward(product, gradient * product);
      });
    }
    write_row(weights, p_.heads, p_.dw.row(b, t));
    products_.pv(alone, products, k, heads_of(p_.dq, b, t), thread);
  }

  // All the rows are one block here: their mass is no larger than the indices.
  void find_shared_teacher() const {
    const int64_t rows = columns_ > 0 ? p_.batch * p_.queries : 0;
    const int64_t tiles = columns_ > 0 ? ceil_div(p_.queries, tile_) : 0;
    const Buffer<TeacherRow<T>> found{rows};
    run_tasks(p_.batch * tiles, [&](int64_t task, int thread) {
      const int64_t b = task / tiles, t = task % tiles * tile_;
      const QueryTile tile = selections_.find(p_, b, {t, std::min(p_.queries, t + tile_)}, thread);
      fill(shared_mass(b, t).data, tile.count * tokens_, T{});
      find_teacher(b, t, tile, shared_mass(b, t), &found[b * p_.queries + t], thread);
    });
    sum_over_ranks(p_.teacher.group, found.data(), rows, shared_mass_.data(), rows * tokens_);
  }

  void find_teacher(int64_t b, int64_t t, const QueryTile& pools, Matrix<T> mass,
                    TeacherRow<T>* rows, int thread) const {
    const Teacher& teacher = p_.teacher;
    const SlotValues<T> logits = logits_.of(thread);
    const QueryTile tile = listed_tokens_.tokens_of(pools, teacher.pool_size, thread);
    for (int64_t i = 0; i < tile.count; ++i) (rows[i] = {mass[i], tile.chosen[i].size}).clear();
    for (int64_t kv_head = 0; kv_head < teacher.kv_heads; ++kv_head) {
      const Span heads{kv_head * group_, (kv_head + 1) * group_};
      teacher_products_.qk(tile, {teacher.q, b, t, heads, teacher.dim},
                           {teacher.k, kv_head, teacher.dim}, logits, thread);
      for (int64_t i = 0; i < tile.count; ++i) {
        for (int64_t h = 0; h < group_; ++h) {
          rows[i].add_head(teacher, b, heads.begin + h, t + i, logits.of(i)[h]);
        }
      }
    }
  }

  const IndexerParams& p_;
  int64_t group_, columns_, tokens_;  // `tokens_` of the teacher, in one row
  TileShape shape_;
  int64_t tile_;
  QuerySchedule schedule_;
  RowWork<T> job_;
  QueryTiles selections_, listed_tokens_;
  SelectedProducts<Word> products_;
  SelectedProducts<TeacherWord> teacher_products_;
  PerSlot<T> per_head_, logits_, mass_, per_key_;
  Buffer<TeacherRow<T>> teacher_rows_;
  Scratch<T> weights_;
  Buffer<T> shared_mass_;
  Scatter<Word> scatter_;
  KeySums<T> dk_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
