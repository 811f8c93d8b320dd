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

// A block multiplies one row of the three weights by so many tokens.
constexpr int kBlockTokens = 4;

template <class E>
FULMEN_KERNEL(kThreads)
multiply_few_tokens(const ProjectionParams p) {
  Coordinates at;
  const int64_t tokens = p.batch * p.tokens, q_rows = p.heads * p.dim;
  const int first = at.next(ceil_div(tokens, kBlockTokens)) * kBlockTokens;
  const bool is_q = at.rest < q_rows, is_k = !is_q && at.rest < q_rows + p.dim;
  const int64_t row = at.rest - (is_q ? 0 : q_rows) - (is_q || is_k ? 0 : p.dim);
  const Row weights =
      is_q ? p.factors.wq.row(row) : (is_k ? p.factors.wk.row(row) : p.factors.ww.row(row));
  Row inputs[kBlockTokens];
  FULMEN_UNROLL
  for (int i = 0; i < kBlockTokens; ++i) {
    const int64_t token = smaller<int64_t>(first + i, tokens - 1), b = token / p.tokens,
                  t = token % p.tokens;
    inputs[i] = is_q ? p.factors.q_input.row(b, t) : p.factors.x.row(b, t);
  }
  float sums[kBlockTokens] = {};
  for_each_in_block({0, is_q ? p.factors.q_hidden : p.hidden}, [&](int64_t d) {
    const float weight = element<float>(weights, d);
    FULMEN_UNROLL
    for (int i = 0; i < kBlockTokens; ++i) sums[i] += weight * widen(element<E>(inputs[i], d));
  });
  auto* out = reinterpret_cast<float*>(is_q ? p.q.data : (is_k ? p.k.data : p.w.data));
  const int64_t width = is_q ? q_rows : (is_k ? p.dim : p.heads);
  FULMEN_UNROLL
  for (int i = 0; i < kBlockTokens; ++i) {
    const float sum = reduce_block(sums[i], Add{});
    if (thread_index() == 0 && first + i < tokens) out[(first + i) * width + row] = sum;
  }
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
  if (const Row to = p.key_out(b, t); to.data) {
    change(to, [&](int64_t d) {
      return centred(d) * inverse * read<T>(p.gain.row(), d) + read<T>(p.shift.row(), d);
    });
  }
  for (int64_t h = 0; h < p.heads; ++h) {
    const Row q = p.q.row(b, t, h);
    change(p.q_out.row(b, t, h),
           [&](int64_t d) { return read<T>(q, d) * (p.q_is_of_x ? factor : 1); });
  }
  for (int64_t h = lane_index(); h < p.heads; h += 32) {
    const T bias = p.bias ? read<T>(p.bias.row(), h) : 0;
    write(p.w.row(b, t), h,
          (read<T>(p.w.row(b, t), h) * factor + bias) * static_cast<T>(p.w_scale));
  }
}

}  // namespace

void finish_projection(const ProjectionParams& p) {
  if (p.factors.x) {
    const int64_t rows = (p.heads + 1) * p.dim + p.heads;
    with_operand<float>(p.factors.x.dtype, [&](auto element) {
      launch(multiply_few_tokens<decltype(element)>,
             rows * ceil_div(p.batch * p.tokens, kBlockTokens), kThreads, kReduceBytes, p);
    });
  }
  launch(p.k.dtype == Dtype::kFloat64 ? finish_tokens<double> : finish_tokens<float>,
         blocks_of_warps(p.batch * p.tokens), kThreads, 0, p);
}

}  // namespace fulmen::cuda
