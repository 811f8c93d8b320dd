// The score stage: I = Σ_h w · f(q·k), and one bit for each f′(q·k).
#pragma once

#include "csrc/cuda/indexer/products.cuh"

namespace fulmen::cuda {

// Where this lane stores the first head's signs: each of four lanes has one row. Null for nowhere.
template <class Acc, class T>
FULMEN_DEVICE uint32_t* first_sign_word(const IndexerParams& p, const RowBlock<T>& block,
                                        Corner warp) {
  const int i = lane_index() % 4;
  if (!p.dq || i >= Acc::kLaneRows || !warp.holds<Acc>(block, i)) return nullptr;
  return block.sign_words(warp.entry, warp.key, p.heads, 0) + warp.query + Acc::row(i);
}

// The signs of a word's 32 keys. Of four lanes, number `first_lane + i` gets those of its row i,
// and the others get 0.
template <class T, class Acc>
FULMEN_DEVICE uint32_t sign_word(ScoreFunction<T> f, Acc& products, int word, int first_lane = 0) {
  uint32_t mine = 0;
  FULMEN_UNROLL
  for (int i = 0; i < Acc::kLaneRows; ++i) {
    uint32_t bits = 0;
    FULMEN_UNROLL
    for (int j = 0; j < 8; ++j) {
      if (f.derivative(products.at(i, word * 8 + j))) bits |= 1u << (j / 2 * 8 + j % 2);
    }
    bits = reduce_lanes<4>(bits << lane_column(), Add{});
    if (first_lane + i == lane_index() % 4) mine = bits;
  }
  return mine;
}

template <class E, bool Whole>
FULMEN_KERNEL(kThreads)
score_tile(const IndexerParams p, const RowBlockOf<E> block) {
  using Tile = PairTile<E>;
  using Acc = typename Tile::Acc;
  Tile::for_each(block, [&](Corner tile) {
    const int64_t b = block.first_batch + tile.entry, t = block.first_query + tile.query;
    const Corner warp = Tile::of_warp(tile);
    uint32_t* signs = first_sign_word<Acc>(p, block, warp);
    Acc scores;
    HeadValues<Acc, Accumulator<E>> weights(block, block.weights, p.heads, warp);
    Tile::template multiply<Whole>(
        p.heads, block.queries - tile.query, p.dim, true,
        {head_of(p.q, b, t, 0), head_of(p.k, b, tile.key, 0), p.keys - tile.key},
        [&](typename Tile::Factors& head) { head.queries = head.queries.shifted(p.q.leading[2]); },
        [&](int) { weights.load_next(); },
        [&](int h, Acc& products) {
          const ScoreFunction<Accumulator<E>> f(p);
          Acc::for_each(
              [&](int i, int j) { scores.at(i, j) += weights[i] * f(products.at(i, j)); });
          if (!p.dq) return;
          FULMEN_UNROLL
          for (int word = 0; word < Acc::kLaneColumns / 8; ++word) {
            const uint32_t bits = sign_word(f, products, word);
            if (signs != nullptr) signs[(word * p.heads + h) * block.sign_queries()] = bits;
          }
        });
    warp.store(block, scores, block.scores);
  });
}

constexpr int kScore128Bytes = 3 * 128 * 128 * 2;

// For the published head size. A warp takes 64 queries and 32 keys. Its keys stay in registers for
// all the heads, so only the queries pass through shared memory, a whole head at a time.
// That leaves no registers for a loop over a ring's turns, so it takes only the first.
template <class E>
FULMEN_KERNEL(kThreads)
score_tile_128(const IndexerParams p, const RowBlockOf<E> block) {
  using Stage = SharedTile<E, 128, 128>;
  using Copy = RowCopy<kThreads, Stage>;
  using Acc = Accumulators<float, 32, 32>;
  using Products = Accumulators<float, 16, 32>;  // more would not fit the registers
  const ScoreFunction<float> f(p);
  const auto stage = [](int i) { return Stage{shared_memory() + i * Stage::kBytes}; };
  const auto elements = [](Row row) { return reinterpret_cast<const E*>(row.data); };
  const int warp_row = warp_index() / 4 * 64, warp_key = warp_index() % 4 * 32;
  PairTile<E>::template for_each<true>(block, [&](Corner tile) {
    const int64_t b = block.first_batch + tile.entry, t = block.first_query + tile.query;
    const int rows = block.queries - tile.query;
    const E* next_head = elements(p.q.row(b, t)) + Copy::offset(p.q.leading[1]);
    const auto corner = [&](int half) {
      return Corner{tile.entry, tile.query + warp_row + 32 * half, tile.key + warp_key};
    };
    // The stream fills its last stage only after its first barrier.
    Copy::start(stage(2), elements(p.k.row(b, tile.key)) + Copy::offset(p.k.leading[1]),
                p.k.leading[1], clamp(p.keys - tile.key, 0, 128));
    commit_copies();
    wait_copies<0>();
    sync_block();
    RightFragment<E> keys[8][2];
    FULMEN_UNROLL
    for (int i = 0; i < 16; ++i) {
      keys[i / 2][i % 2] =
          load_right<Depth::kAlongRows>(stage(2), warp_key + i % 2 * 16, i / 2 * 16);
    }

    uint32_t* signs[] = {first_sign_word<Acc>(p, block, corner(0)),
                         first_sign_word<Acc>(p, block, corner(1))};
    Acc scores[2];
    HeadValues<Accumulators<float, 64, 32>, float> weights(block, block.weights, p.heads,
                                                           corner(0));
    const uint32_t heads = p.heads, sign_queries = block.sign_queries();
    uint32_t loaded = 0;
    auto stream = stream_of<3>([&](int i) {
      if (loaded++ < heads) Copy::start(stage(i), next_head, p.q.leading[1], rows);
      next_head += p.q.leading[2];
    });
    FULMEN_NO_UNROLL
    for (uint32_t h = 0; h < heads; ++h) {
      weights.load_next();
      const int i = stream.next();
      FULMEN_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (warp_row + 32 * half >= rows) break;
        uint32_t bits = 0;
        FULMEN_UNROLL
        for (int n = 0; n < 2; ++n) {
          Products products;
          FULMEN_UNROLL
          for (int step = 0; step < 8; ++step) {
            const Stage from = stage(i).from_row(32 * half + 16 * n).from_column(step / 4 * 64);
            products.add(0, load_left<Depth::kAlongRows>(from, warp_row, step % 4 * 16),
                         keys[step]);
          }
          Products::for_each([&](int r, int c) {
            scores[half].at(2 * n + r, c) += weights[4 * half + 2 * n + r] * f(products.at(r, c));
          });
          if (p.dq) bits |= sign_word(f, products, 0, 2 * n);
        }
        if (signs[half] != nullptr) signs[half][h * sign_queries] = bits;
      }
    }
    corner(0).store(block, scores[0], block.scores);
    corner(1).store(block, scores[1], block.scores);
  });
}

}  // namespace fulmen::cuda
