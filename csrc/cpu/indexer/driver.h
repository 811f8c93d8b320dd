// Runs the stages that the parameters ask for, block by block.
#pragma once

#include "csrc/cpu/indexer/decoding_teacher.h"
#include "csrc/cpu/indexer/key_gradient.h"
#include "csrc/cpu/indexer/query_gradient.h"
#include "csrc/cpu/indexer/rows.h"
#include "csrc/cpu/indexer/scores.h"
#include "csrc/cpu/indexer/teacher.h"
#include "csrc/cpu/sparse/indexer.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word, class TeacherWord>
void run_stages_in(const IndexerParams& p, RowWork<Accumulator<Word>> job) {
  using T = Accumulator<Word>;
  const Plan plan(p);
  const Workspace<T> work(p, plan);
  const ScoreStage<Word> scores(p, plan, work);
  const RowStage<T> rows(p, plan, work, job);
  std::optional<TeacherStage<TeacherWord>> teacher;
  std::optional<DecodingTeacherStage<TeacherWord>> decoding_teacher;
  std::optional<QueryGradientStage<Word>> query_gradient;
  std::optional<KeyGradientStage<Word>> key_gradient;
  if (DecodingTeacherStage<TeacherWord>::suits(p, plan)) {
    decoding_teacher.emplace(p, plan, work);
  } else if (p.teacher.q) {
    teacher.emplace(p, plan, work);
  }
  if (p.dq) {
    query_gradient.emplace(p, plan, work);
    key_gradient.emplace(p, plan, work);
  }

  for (const Block& block : plan.blocks) {
    if (teacher) teacher->run(block);
    if (decoding_teacher) decoding_teacher->run(block);
    scores.run(block);
    rows.run(block);
    if (query_gradient) query_gradient->run(block);
    if (key_gradient) key_gradient->run(block);
  }
  if (key_gradient) key_gradient->finish();
}

template <class T>
void run_stages(const IndexerParams& p, RowWork<T> job) {
  // A single query with few heads would not repay packing the keys for its gradients.
  const bool is_step = p.dq && p.queries == 1 && p.heads <= 2 * kFewHeads && !p.teacher.group;
  if (p.indices || (is_step && p.keys * p.teacher.pool_size <= 1 << 30)) {
    return with_listed_word<T>(p.q.dtype, p.heads, [&](auto word) {
      with_listed_word<T>(p.teacher.q.dtype, p.teacher.group_size(), [&](auto teacher_word) {
        SparseIndexer<decltype(word), decltype(teacher_word)>(p, job).run();
      });
    });
  }
  with_word<T>(p.q.dtype, [&](auto word) {
    with_word<T>(p.teacher.q.dtype, [&](auto teacher_word) {
      run_stages_in<decltype(word), decltype(teacher_word)>(p, job);
    });
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
