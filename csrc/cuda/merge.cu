#include "csrc/cuda/block.cuh"
#include "csrc/cuda/kernels.h"

namespace fulmen::cuda {
namespace {

// A warp for each row.
template <class T>
FULMEN_KERNEL(kThreads)
merge_rows(const MergeParams p) {
  const int64_t row = warp_in_grid();
  if (row >= p.batch * p.queries * p.heads) return;
  const int64_t h = row % p.heads, t = row / p.heads % p.queries, b = row / p.heads / p.queries;
  const T given_a = read<T>(p.a.lse.row(b, h), t), given_b = read<T>(p.b.lse.row(b, h), t);
  const bool has_a = !is_infinite(given_a), has_b = !is_infinite(given_b);
  const T lse_a = has_a ? given_a : -infinity<T>(), lse_b = has_b ? given_b : -infinity<T>();
  const T highest = larger(lse_a, lse_b), level = finite_or_zero(highest);
  const T mass_a = exp(lse_a - level), mass_b = exp(lse_b - level);
  const T total = has_a || has_b ? mass_a + mass_b : 1;
  const T share_a = mass_a / total, share_b = mass_b / total;

  T difference = 0;
  for (int64_t d = lane_index(); d < p.dim; d += 32) {
    const T of_a = has_a ? read<T>(p.a.out.row(b, t, h), d) : 0;
    const T of_b = has_b ? read<T>(p.b.out.row(b, t, h), d) : 0;
    if (!p.grad_out) {
      write(p.out.row(b, t, h), d, of_a * share_a + of_b * share_b);
      continue;
    }
    const T grad = read<T>(p.grad_out.row(b, t, h), d);
    write(p.a.d_out.row(b, t, h), d, has_a ? grad * share_a : 0);
    write(p.b.d_out.row(b, t, h), d, has_b ? grad * share_b : 0);
    difference += grad * (of_a - of_b);
  }
  difference = reduce_lanes<32>(difference, Add{});
  if (lane_index() != 0) return;
  if (!p.grad_out) return write(p.lse.row(b, h), t, highest + log(total));
  const T d_lse = p.grad_lse ? read<T>(p.grad_lse.row(b, h), t) : 0;
  write(p.a.d_lse.row(b, h), t, has_a ? share_a * (d_lse + share_b * difference) : 0);
  write(p.b.d_lse.row(b, h), t, has_b ? share_b * (d_lse - share_a * difference) : 0);
}

}  // namespace

void merge(const MergeParams& p) {
  launch(p.a.out.dtype == Dtype::kFloat64 ? merge_rows<double> : merge_rows<float>,
         blocks_of_warps(p.batch * p.queries * p.heads), kThreads, 0, p);
}

}  // namespace fulmen::cuda
