// One query's finished scores, as a driver hands them to a job.
#pragma once

#include "csrc/cpu/simd/convert.h"
#include "csrc/cpu/simd/math.h"

namespace fulmen::cpu::FULMEN_ISA {

// Each array has a value for each of the `size` keys that the query sees. Those are the columns
// from `first_column` on, or else those that are `listed`.
template <class T>
struct ScoreRow {
  int64_t batch, query, size, first_column;
  const int32_t* listed;
  T* scores;   // a job with gradients leaves dI here
  T* target;   // the teacher's mass if there is one, or else room for a target
  T* weights;  // room for the job

  struct Softmax {
    T row_max, row_sum;
  };

  // Leaves exp(scores - row_max) in `weights`.
  Softmax softmax() const {
    const T* from = scores;
    T* to = weights;
    const T highest = max_over<T>(size, [=](auto at) { return at.load(from); });
    const T row_max = std::isinf(highest) ? 0 : highest;
    return {row_max, sum_over<T>(size, [=](auto at) {
              const Vec<T> weight = exp(at.load(from) - row_max);
              at.store(to, weight);
              return weight;
            })};
  }

  // Of a [B,Sq] tensor.
  T value_in(const View& per_row) const { return read_value<T>(per_row.row(batch), query); }

  // Fills `target` from a [B,Sq,columns] tensor.
  void read_target(const View& table, int64_t columns) const {
    const Row from = table.row(batch, query).from(first_column);
    read_row(from, listed ? columns : size, target);
    // A listed column is never before its place in the list.
    for (int64_t i = 0; listed && i < size; ++i) target[i] = target[listed[i]];
  }

  void write_columns(const T* values, T unseen, const View& table, int64_t columns) const {
    T* out = reinterpret_cast<T*>(table.row(batch, query).data);
    if (listed) {
      fill(out, columns, unseen);
      for (int64_t i = 0; i < size; ++i) out[listed[i]] = values[i];
      return;
    }
    fill(out, first_column, unseen);
    std::copy_n(values, size, out + first_column);
    fill(out + first_column + size, columns - first_column - size, unseen);
  }
};

// It is called once for each query, from any thread.
template <class T>
using RowWork = c10::function_ref<void(ScoreRow<T>)>;

}  // namespace fulmen::cpu::FULMEN_ISA
