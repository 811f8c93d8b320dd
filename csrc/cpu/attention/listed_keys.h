// Runs attention over selected keys as dense tiles under a mask, where that is cheaper. With few
// heads to a key head, gathering a key costs about as much as several dense products with it.
#pragma once

#include "csrc/cpu/attention/row_run.h"

namespace fulmen::cpu::FULMEN_ISA {

// Each query's range from its first listed key to its last.
class ListedRanges {
 public:
  explicit ListedRanges(const AttentionParams& p)
      : ranges_{may_pay(p) ? p.batch : 0, p.queries, 2} {
    if (!may_pay(p)) return;
    const Buffer<int64_t> counts{p.batch, p.queries};
    run_tasks(p.batch * p.queries, [&](int64_t row, int) { counts[row] = find_range(p, row); });
    int64_t listed = 0, spanned = 0;
    for (int64_t row = 0; row < p.batch * p.queries; ++row) {
      if (counts[row] < 0) return;
      listed += counts[row], spanned += ranges_[2 * row + 1] - ranges_[2 * row];
    }
    if (spanned > kDenseKeysPerGather * listed) return;
    view = {reinterpret_cast<char*>(ranges_.data()), Dtype::kInt64, {2 * p.queries, 2}, 1};
  }

  View view;  // absent where gathering is cheaper

 private:
  static constexpr int64_t kDenseKeysPerGather = 3;

  static bool may_pay(const AttentionParams& p) {
    const bool has_results = !p.grad_out || p.dv;
    return p.indices && has_results && p.group() <= 4 && p.queries >= 256 && p.slots >= 64 &&
           p.keys <= 1 << 30;
  }

  // Returns how many keys are listed. A mask cannot count a key twice, so that is -1 unless they
  // ascend, as top-k's do.
  int64_t find_range(const AttentionParams& p, int64_t row) const {
    const KeyList listed = p.list(row / p.queries, row % p.queries);
    int64_t count = 0, begin = 0, end = 0;
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      const int64_t key = listed.key(slot);
      if (key < 0) continue;
      if (key < end) return -1;
      begin = count++ == 0 ? key : begin, end = key + 1;
    }
    ranges_[2 * row] = begin, ranges_[2 * row + 1] = end;
    return count;
  }

  Buffer<int64_t> ranges_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
