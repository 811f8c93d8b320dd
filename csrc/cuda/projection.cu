#include "csrc/cuda/block.cuh"
#include "csrc/cuda/kernels.h"

namespace fulmen::cuda {
namespace {

template <class T, class Term>
FULMEN_DEVICE T mean_in_warp(int64_t size, Term term) {
  T sum = 0;
  for (int64_t i = lane_index(); i < size; i += 32) sum += term(i);
  return reduce_lanes<32>(sum, Add{}) / static_cast<T>(size);
}

// A warp for each token. A lane reads and writes only its own pairs of channels.
template <class T>
FULMEN_KERNEL(kThreads)
finish_tokens(const ProjectionParams p) {
  if (warp_in_grid() >= p.batch * p.tokens) return;
  const int64_t b = warp_in_grid() / p.tokens, t = warp_in_grid() % p.tokens;
  const auto square = [](T x) { return x * x; };
  T factor = 1;
  if (p.x) {
    const T mean =
        mean_in_warp<T>(p.hidden, [&](int64_t i) { return square(read<T>(p.x.row(b, t), i)); });
    factor = 1 / larger<T>(static_cast<T>(ProjectionParams::kLeastNorm), sqrt(mean));
  }
  const auto change = [&](Row row, auto value) {
    for (int64_t i = lane_index(); i < p.pairs; i += 32) {
      const int64_t first = p.interleaved ? 2 * i : i,
                    second = first + (p.interleaved ? 1 : p.pairs);
      const T x = value(first), y = value(second);
      const T cos = read<T>(p.cos.row(b, t), i), sin = read<T>(p.sin.row(b, t), i);
      write(row, first, x * cos - y * sin), write(row, second, y * cos + x * sin);
    }
    for (int64_t d = 2 * p.pairs + lane_index(); d < p.dim; d += 32) write(row, d, value(d));
  };

  const Row k = p.k.row(b, t);
  const T mean = mean_in_warp<T>(p.dim, [&](int64_t d) { return read<T>(k, d) * factor; });
  const auto centred = [&](int64_t d) { return read<T>(k, d) * factor - mean; };
  const T variance = mean_in_warp<T>(p.dim, [&](int64_t d) { return square(centred(d)); });
  const T inverse = 1 / sqrt(variance + static_cast<T>(p.eps));
  sync_warp();  // the sums above read channels that other lanes write
  change(k, [&](int64_t d) {
    return centred(d) * inverse * read<T>(p.gain.row(), d) + read<T>(p.shift.row(), d);
  });
  for (int64_t h = 0; h < p.heads; ++h) {
    const Row q = p.q.row(b, t, h);
    change(q, [&](int64_t d) { return read<T>(q, d) * (p.q_is_of_x ? factor : 1); });
  }
  for (int64_t h = lane_index(); h < p.heads; h += 32) {
    const T bias = p.bias ? read<T>(p.bias.row(), h) : 0;
    write(p.w.row(b, t), h,
          (read<T>(p.w.row(b, t), h) * factor + bias) * static_cast<T>(p.w_scale));
  }
}

}  // namespace

void finish_projection(const ProjectionParams& p) {
  launch(p.k.dtype == Dtype::kFloat64 ? finish_tokens<double> : finish_tokens<float>,
         blocks_of_warps(p.batch * p.tokens), kThreads, 0, p);
}

}  // namespace fulmen::cuda
