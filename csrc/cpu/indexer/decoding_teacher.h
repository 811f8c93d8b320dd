// The teacher stage for a few queries against many keys. TeacherStage would read every key once
// per head for a product of a row or two; here one query's heads are the rows.
#pragma once

#include "csrc/cpu/indexer/teacher.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class DecodingTeacherStage {
  using T = Accumulator<Word>;

 public:
  // Each query takes barriers of its own, which cost too much for a short row.
  static bool suits(const IndexerParams& p, const Plan& plan) {
    const Teacher& teacher = p.teacher;
    return teacher.heads > 0 && teacher.pool_size == 1 && plan.max_keys >= 2048 &&
           p.queries <= std::min(kBandQueries, teacher.heads / teacher.kv_heads);
  }

  DecodingTeacherStage(const IndexerParams& p, const Plan& plan, const Workspace<T>& work)
      : teacher_(p.teacher),
        plan_(plan),
        work_(work),
        stride_(round_up(plan.max_keys, kTileKeys) + kTileKeys + kLanes<T>),
        heads_at_once_(even_share(teacher_.heads, kLogitsBytes / sizeof(T) / stride_)),
        parts_(std::min(kMostParts, heads_at_once_)),
        keys_(p, plan, teacher_.k, teacher_.kv_heads, teacher_.dim, false),
        queries_{teacher_.heads, padded_words<Word>(teacher_.dim)},
        logits_{heads_at_once_, stride_},
        part_masses_{parts_, stride_} {}

  void run(const Block& block) const {
    fill(work_.teacher.data(), block.pairs, T{});
    for (const Queries& band : block.bands) {
      for (int64_t i = 0; i < band.count; ++i) run_query(band, i);
    }
    work_.sum_teacher_over_ranks(teacher_.group, block);
  }

 private:
  static constexpr int64_t kLogitsBytes = 32 << 20;
  // The heads are summed in parts, whose number does not follow the threads', so the bits do not.
  static constexpr int64_t kMostParts = 8;

  static int64_t even_share(int64_t count, int64_t most) {
    return ceil_div(count, ceil_div(count, std::max<int64_t>(most, 1)));
  }

  Matrix<Word> queries() const { return {queries_.data(), padded_words<Word>(teacher_.dim)}; }

  void run_query(const Queries& band, int64_t i) const {
    const int64_t b = band.batch, t = band.first + i;
    const Span keys = plan_.visible(b, t);
    TeacherRow<T>& total = work_.start_teacher_row(band, i, keys);
    if (keys.empty()) return;
    TeacherRow<T> parts[kMostParts];
    for (int64_t head = 0; head < teacher_.heads; ++head) {
      read_words(teacher_.q.row(b, t, head), teacher_.dim, queries()[head]);
    }
    for (int64_t first = 0; first < teacher_.heads; first += heads_at_once_) {
      const Span heads{first, std::min(teacher_.heads, first + heads_at_once_)};
      compute_logits(band, heads, {keys.begin / kTileKeys, ceil_div(keys.end, kTileKeys)});
      run_tasks(parts_, [&](int64_t part, int) {
        if (first == 0) (parts[part] = {&part_masses_[part * stride_], keys.size()}).clear();
        for (int64_t row = part; row < heads.size(); row += parts_) {
          T* logits = &logits_[row * stride_ + keys.begin % kTileKeys];
          parts[part].add_head(teacher_, b, first + row, t, logits);
        }
      });
    }
    for (int64_t part = 0; part < parts_; ++part) total.add(parts[part].mass, parts[part].level);
  }

  void compute_logits(const Queries& band, Span heads, Span tiles) const {
    const int64_t per_kv_head = teacher_.heads / teacher_.kv_heads;
    const int64_t pieces = std::min<int64_t>(tiles.size(), 4 * thread_count());
    run_tasks(pieces, [&](int64_t piece, int thread) {
      const int64_t end = tiles.size() * (piece + 1) / pieces;
      for (int64_t i = tiles.size() * piece / pieces; i < end; ++i) {
        const int64_t keys = band.keys_in(tiles.begin + i);
        for (int64_t kv = heads.begin / per_kv_head; kv * per_kv_head < heads.end; ++kv) {
          const Span rows = heads.overlap({kv * per_kv_head, (kv + 1) * per_kv_head});
          multiply<Word>(
              rows.size(), keys, words_for<Word>(teacher_.dim), queries().at(rows.begin, 0),
              keys_.get(band.batch, kv, tiles.begin + i, thread),
              {&logits_[(rows.begin - heads.begin) * stride_ + i * kTileKeys], stride_}, false);
        }
      }
    });
  }

  const Teacher& teacher_;
  const Plan& plan_;
  const Workspace<T>& work_;
  int64_t stride_, heads_at_once_, parts_;
  KeyTiles<Word> keys_;
  Buffer<Word> queries_;
  Buffer<T> logits_, part_masses_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
