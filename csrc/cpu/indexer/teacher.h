// The teacher stage: attention probabilities, summed over heads.
#pragma once

#include "csrc/cpu/indexer/key_tiles.h"
#include "csrc/cpu/indexer/teacher_row.h"
#include "csrc/cpu/indexer/workspace.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class TeacherStage {
  using T = Accumulator<Word>;

 public:
  TeacherStage(const IndexerParams& p, const Plan& plan, const Workspace<T>& work)
      : teacher_(p.teacher),
        plan_(plan),
        work_(work),
        keys_(p, plan, teacher_.k, teacher_.kv_heads, teacher_.dim,
              p.queries > kBandQueries || teacher_.heads > teacher_.kv_heads, teacher_.pool_size),
        queries_(kBandQueries, padded_words<Word>(teacher_.dim)) {}

  void run(const Block& block) const {
    keys_.prepare(block);
    // Bands are cut further only to feed every thread, as each piece reads all the keys.
    const int64_t bands = block.bands.size();
    if (teacher_.group)
      fill(work_.teacher.data(), block.pairs * teacher_.pool_size, T{});  // the gaps too
    const int64_t pieces = std::min(ceil_div(thread_count(), bands), kBandQueries / 4);
    run_tasks(bands * pieces, [&](int64_t task, int thread) {
      const Queries& band = block.bands[bands - 1 - task / pieces];
      const int64_t piece = task % pieces;
      const Span rows{band.count * piece / pieces, band.count * (piece + 1) / pieces};
      if (!rows.empty()) run_rows(band, rows, thread);
    });
    work_.sum_teacher_over_ranks(teacher_.group, block);
  }

 private:
  void run_rows(const Queries& band, Span rows, int thread) const {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      work_.start_teacher_row(band, i, plan_.visible(band.batch, band.first + i));
    }
    for (int64_t head = 0; head < teacher_.heads && !band.tiles.empty(); ++head) {
      check_interrupt();
      compute_logits(band, rows, head, thread);
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const Span keys = plan_.visible(band.batch, band.first + i);
        if (keys.empty()) continue;
        if (head + 1 < teacher_.heads) {
          prefetch_row(teacher_.q.row(band.batch, band.first + i, head + 1), teacher_.dim);
        }
        T* logits = &work_.scores[band.offset(i, keys.begin) * teacher_.pool_size];
        work_.teacher_rows[band.first_row + i].add_head(teacher_, band.batch, head, band.first + i,
                                                        logits);
      }
    }
  }

  void compute_logits(const Queries& band, Span rows, int64_t head, int thread) const {
    const Matrix<Word> queries{queries_.of(thread), padded_words<Word>(teacher_.dim)};
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t t = band.first + rows.begin + i;
      read_words(teacher_.q.row(band.batch, t, head), teacher_.dim, queries[i]);
    }
    const int64_t kv_head = head / (teacher_.heads / teacher_.kv_heads);
    const Span tiles = teacher_.tokens(band.tiles);
    const int64_t origin = band.offset(rows.begin, 0) * teacher_.pool_size;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      multiply<Word>(
          rows.size(), band.keys_in(tile, teacher_.pool_size), words_for<Word>(teacher_.dim),
          queries, keys_.get(band.batch, kv_head, tile, thread),
          {&work_.scores[origin + tile * kTileKeys], band.stride * teacher_.pool_size}, false);
    }
  }

  const Teacher& teacher_;
  const Plan& plan_;
  const Workspace<T>& work_;
  KeyTiles<Word> keys_;
  Scratch<Word> queries_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
