// The backward pass of sparse attention in one kernel. With P = exp(scale · q·k - lse) and
// dS = P · (grad_out · v - delta): dq = scale · dS @ k, dk = scale · dSᵀ @ q and dv = Pᵀ @
// grad_out. The scale comes last, because dS would underflow in fp16. A block sums dk and dv over
// its heads, and then adds them to the keys' sums with atomics.
#include "csrc/cuda/attention/query_state.cuh"
#include "csrc/cuda/sparse/fused_block.cuh"

namespace fulmen::cuda {
namespace {

// [B][Sk][key head][channel]. A lane holds four of each 16 channels, so those 16 are stored in the
// order that makes each atomic instruction contiguous.
struct KeySums {
  float *dk, *dv;  // one array, if v is k

  FULMEN_DEVICE static int place(int lane_in_row, int i) {
    return has_vector_atomics() ? 4 * lane_in_row + i : 4 * i + lane_in_row;
  }
};

FULMEN_KERNEL(kThreads)
clear_key_sums(float* sums, int64_t size) {
  for_each_in_grid(size, [&](int64_t i) { sums[i] = 0; });
}

FULMEN_KERNEL(kThreads)
round_key_sums(const float* sums, int64_t size, const Row to) {
  for_each_in_grid(size, [&](int64_t i) {
    const int d = i % 16;
    write(to, i, sums[i - d + KeySums::place(d % 8 / 2, d / 8 * 2 + d % 2)]);
  });
}

using KeyGradient = Accumulators<float, 32, 32>;

// `to` is the first channel of key 0.
FULMEN_DEVICE void add_to_keys(KeyGradient& x, const int* keys, float* to, int64_t stride) {
  FULMEN_UNROLL
  for (int i = 0; i < KeyGradient::kLaneRows; ++i) {
    const int key = keys[KeyGradient::row(i)], lane = lane_index() % 4;
    if (key < 0) continue;
    FULMEN_UNROLL
    for (int j = 0; j < KeyGradient::kLaneColumns; j += 4) {
      float* sums = to + key * stride + 4 * j;
      if (has_vector_atomics()) {
        atomic_add4(sums + KeySums::place(lane, 0), x.at(i, j), x.at(i, j + 1), x.at(i, j + 2),
                    x.at(i, j + 3));
      } else {
        FULMEN_UNROLL
        for (int n = 0; n < 4; ++n) atomic_add(sums + KeySums::place(lane, n), x.at(i, j + n));
      }
    }
  }
}

// The warps take turns at the 32 × 32 pieces of a tile's dk, and then of its dv.
template <class E, class S>
FULMEN_DEVICE void add_key_gradients(const FusedBlock<E, S>& block, const int* keys, KeySums sums,
                                     float scale) {
  constexpr int kRuns = S::kKeys / 32;
  const bool is_one_array = sums.dv == sums.dk;
  const int pieces = kRuns * (S::kDim + (is_one_array ? 0 : S::kValueDim)) / 32;
  const int64_t stream = block.b * block.p.keys * block.p.kv_heads + block.kv_head;
  FULMEN_NO_UNROLL
  for (int piece = warp_index(); piece < pieces; piece += S::kWarps) {
    const int key = piece % kRuns * 32;
    const bool of_keys = piece / kRuns * 32 < S::kDim;
    const int d = piece / kRuns * 32 - (of_keys ? 0 : S::kDim);
    KeyGradient gradient;
    if (of_keys) {
      add_product<Depth::kDownColumns, S::kHeads, 16>(gradient, block.weights(), S::kKeys + key, 0,
                                                      block.q(), d);
      KeyGradient::for_each([&](int i, int j) { gradient.at(i, j) *= scale; });
    }
    if (!of_keys || (is_one_array && d < S::kValueDim)) {
      add_product<Depth::kDownColumns, S::kHeads, 16>(gradient, block.weights(), key, 0,
                                                      block.grad_out(), d);
    }
    const int width = of_keys ? S::kDim : S::kValueDim;
    add_to_keys(gradient, keys + key, (of_keys ? sums.dk : sums.dv) + stream * width + d,
                block.p.kv_heads * width);
  }
}

template <class E, class S>
FULMEN_KERNEL(S::kBlockThreads)
fused_attention_backward(const AttentionParams p, const QueryState<float>* states,
                         const KeySums sums) {
  using Logits = WarpLogits<S>;
  // For dq, four warps take turns at 16 channels.
  constexpr int kWarpHeads = S::kHeads / (S::kWarps / 4);
  using QueryGradient = Accumulators<float, kWarpHeads, S::kDim / 4>;
  const FusedBlock<E, S> block(p);
  const int warp_head = warp_index() / 4 * kWarpHeads, warp_d = warp_index() % 4 * 16;
  const float scale = p.scale;

  float *lse = block.per_head(0), *delta = block.per_head(1);
  if (thread_index() < S::kHeads) {
    const int head = block.first_head + smaller(thread_index(), block.heads - 1);
    const QueryState<float> state = states[(block.b * p.heads + head) * p.queries + block.t];
    lse[thread_index()] = state.lse, delta[thread_index()] = state.delta;
  }
  block.load_heads(block.q(), p.q);
  block.load_heads(block.grad_out(), p.grad_out);

  QueryGradient dq;
  block.for_each_tile([&](auto tile) {
    Logits weights(block.q(), tile.k), d_logits(block.grad_out(), tile.v);
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int head = Logits::head(i);
      FULMEN_UNROLL
      for (int j = 0; j < Logits::kLaneKeys; ++j) {
        const bool counts = head < block.heads && tile.keys[Logits::key(j)] >= 0;
        const float weight = fast_exp(rounded_product(weights.at(i, j), scale) - lse[head]);
        weights.at(i, j) = counts ? weight : 0;
        d_logits.at(i, j) = counts ? weight * (d_logits.at(i, j) - delta[head]) : 0;
      }
    }
    weights.store(block.weights());
    d_logits.store(block.weights(), S::kKeys);
    sync_block();
    add_product<Depth::kAlongRows, S::kKeys, 64>(dq, block.weights(), warp_head, S::kKeys, tile.k,
                                                 warp_d);
    add_key_gradients(block, tile.keys, sums, scale);
  });

  FULMEN_UNROLL
  for (int i = 0; i < QueryGradient::kLaneRows; ++i) {
    const int head = warp_head + QueryGradient::row(i);
    if (head >= block.heads) break;
    E* row = reinterpret_cast<E*>(p.dq.row(block.b, block.t, block.first_head + head).data);
    FULMEN_UNROLL
    for (int j = 0; j < QueryGradient::kLaneColumns; j += 2) {
      store_pair(row + warp_d + strided_column<64>(j), dq.at(i, j) * scale,
                 dq.at(i, j + 1) * scale);
    }
  }
}

template <class E, class S>
void run_backward(const AttentionParams& p) {
  const int64_t rows = p.batch * p.heads * p.queries, keys = p.batch * p.keys * p.kv_heads;
  const int64_t dk_size = keys * p.dim, dv_size = p.dv ? keys * p.value_dim : 0;
  const Buffer<QueryState<float>> states{rows};
  const Buffer<float> both{dk_size + dv_size};
  const KeySums sums{both.data(), both.data() + (p.dv ? dk_size : 0)};
  launch(find_query_states<float>, blocks_of_warps(rows), kThreads, 0, p, states.data());
  launch(clear_key_sums, blocks_for(dk_size + dv_size), kThreads, 0, sums.dk, dk_size + dv_size);
  launch(fused_attention_backward<E, S>, p.batch * p.queries * S::blocks_for_a_query(p),
         S::kBlockThreads, S::kSharedBytes, p, states.data(), sums);
  const auto round = [](const float* from, int64_t size, const View& to) {
    launch(round_key_sums, blocks_for(size), kThreads, 0, from, size, Row{to.data, to.dtype, 1});
  };
  round(sums.dk, dk_size, p.dk);
  round(sums.dv, dv_size, p.dv);
}

}  // namespace

bool fused_backward(const AttentionParams& p) {
  if (p.deterministic || !has_aligned_rows(p.grad_out)) return false;
  return with_fused_shape(
      AttentionShapes<FusedPass::kBackward>{}, p, device_limits(),
      [&](auto element, auto shape) { run_backward<decltype(element), decltype(shape)>(p); });
}

}  // namespace fulmen::cuda
