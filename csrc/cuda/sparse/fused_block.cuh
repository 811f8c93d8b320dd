// What the fused kernels share: a block's tiles, the loop that gathers its keys, and two products.
#pragma once

#include "csrc/cuda/fragments.cuh"
#include "csrc/cuda/sparse/fused_shapes.h"

namespace fulmen::cuda {

template <class E>
FULMEN_DEVICE void store_pair(E* to, float first, float second) {
  *reinterpret_cast<uint32_t*>(to) = narrow<E>(first).bits | uint32_t{narrow<E>(second).bits} << 16;
}

// sums += a @ b over `Length`, which runs down b's columns. The left fragments stay in registers
// while the right ones pass by, so the sums may be wide. Those are `Stride` columns apart: at a
// multiple of the swizzle's 64, they all share one address register.
template <Depth Layout, int Length, int Stride, class Acc, class Left, class Right>
FULMEN_DEVICE void add_product(Acc& sums, Left a, int first_row, int first_depth, Right b,
                               int first_column) {
  using E = typename Left::Element;
  const auto step = [&](int d) {
    LeftFragment<E> left[Acc::kLeft];
    FULMEN_UNROLL
    for (int i = 0; i < Acc::kLeft; ++i) {
      left[i] = Layout == Depth::kAlongRows
                    ? load_left<Layout>(a.from_row(16 * i), first_row, first_depth + d)
                    : load_left<Layout>(a.from_row(d), first_row + 16 * i, first_depth);
    }
    FULMEN_UNROLL
    for (int j = 0; j < Acc::kRight; ++j) {
      const auto right = load_right<Depth::kDownColumns>(
          b.from_row(d).from_column(Stride * j / 64 * 64), first_column + Stride * j % 64, 0);
      FULMEN_UNROLL
      for (int i = 0; i < Acc::kLeft; ++i) {
        mma<E>(sums.values[i][2 * j], left[i].parts, right.parts[0], right.parts[1]);
        mma<E>(sums.values[i][2 * j + 1], left[i].parts, right.parts[2], right.parts[3]);
      }
    }
  };
  // Beside wide sums there are no registers for the next step's fragments.
  if constexpr (Acc::kLeft * Acc::kRight >= 16) {
    FULMEN_NO_UNROLL
    for (int d = 0; d < Length; d += 16) step(d);
  } else {
    FULMEN_UNROLL
    for (int d = 0; d < Length; d += 16) step(d);
  }
}

// A lane's j-th column of such sums.
template <int Stride>
FULMEN_DEVICE int strided_column(int j) {
  return j / 4 * Stride + j % 4 / 2 * 8 + lane_column() + j % 2;
}

// A warp's part of a tile of heads × keys. A lane has two heads, i, and two neighbouring keys of
// each eight, j.
template <class S>
struct WarpLogits {
  static constexpr int kLaneKeys = S::kWarpKeys / 4;

  FULMEN_DEVICE static int part() { return warp_index() % S::kKeyParts; }
  FULMEN_DEVICE static int first_head() { return warp_index() / S::kKeyParts * 16; }
  FULMEN_DEVICE static int head(int i) { return first_head() + 8 * i + lane_row(); }
  FULMEN_DEVICE static int key(int j) {
    return part() * S::kWarpKeys + j / 2 * 8 + lane_column() + j % 2;
  }

  // The products of the heads' rows with the keys' first channels.
  template <class Heads, class Keys>
  FULMEN_DEVICE WarpLogits(Heads heads, Keys keys) {
    using E = typename Heads::Element;
    FULMEN_NO_UNROLL
    for (int first = 0; first < Heads::kColumns; first += 64) {
      const Heads a = heads.from_column(first);
      const Keys b = keys.from_column(first);
      FULMEN_UNROLL
      for (int d = 0; d < 64; d += 32) {
        const auto low = load_left<Depth::kAlongRows>(a, first_head(), d);
        const auto high = load_left<Depth::kAlongRows>(a, first_head(), d + 16);
        FULMEN_UNROLL
        for (int n = 0; n < kLaneKeys / 2; ++n) {
          uint32_t right[4];  // eight keys, by 32 channels
          load_quarters<Depth::kAlongRows>(right, b.from_row(8 * n), part() * S::kWarpKeys,
                                           d + lane_index() / 8 * 8);
          mma<E>(values[n], low.parts, right[0], right[1]);
          mma<E>(values[n], high.parts, right[2], right[3]);
        }
      }
    }
  }

  FULMEN_DEVICE float& at(int i, int j) { return values[j / 2][2 * i + j % 2]; }

  template <class Tile>
  FULMEN_DEVICE void store(Tile to, int first_column = 0) {
    FULMEN_UNROLL
    for (int j = 0; j < kLaneKeys; j += 2) {
      store_pair(to.at(head(0), first_column + key(j)), at(0, j), at(0, j + 1));
      store_pair(to.from_row(8).at(head(0), first_column + key(j)), at(1, j), at(1, j + 1));
    }
  }

  float values[kLaneKeys / 2][4] = {};
};

template <class E, class S>
struct FusedBlock {
  using HeadTile = SharedTile<E, S::kHeads, S::kDim>;
  using GradOutTile = SharedTile<E, S::kHeads, S::kValueDim>;
  using KeyTile = SharedTile<E, S::kKeys, S::kDim>;
  using WeightTile = SharedTile<E, S::kHeads, S::kWeightColumns>;

  struct Gathered {
    KeyTile k, v;
    const int* keys;  // -1 for an empty slot, whose rows are zeros
    int first_slot;
  };

  FULMEN_DEVICE static HeadTile q() { return {shared_memory()}; }
  FULMEN_DEVICE static GradOutTile grad_out() { return {shared_memory() + S::kGradOutAt}; }
  FULMEN_DEVICE static WeightTile weights() { return {shared_memory() + S::kWeightsAt}; }
  // kKeyParts + 1 arrays, with a value for each head.
  FULMEN_DEVICE static float* per_head(int array) {
    return reinterpret_cast<float*>(shared_memory() + S::kPerHeadAt) + array * S::kHeads;
  }

  // Each query's slots are cut into `splits`, for as many blocks.
  FULMEN_DEVICE explicit FusedBlock(const AttentionParams& p, int splits = 1, int64_t first_row = 0)
      : p(p), splits(splits) {
    Coordinates at;
    const int group = p.group(), in_group = at.next(ceil_div(group, S::kHeads)) * S::kHeads;
    kv_head = at.next(p.kv_heads);
    split = at.next(splits);
    row = at.rest;
    b = (first_row + row) / p.queries, t = (first_row + row) % p.queries;
    first_head = kv_head * group + in_group;
    heads = smaller(S::kHeads, group - in_group);
  }

  // Starts to copy the block's heads of a [B,Sq,Ha,dim] tensor. They land before the first tile.
  template <class Tile>
  FULMEN_DEVICE void load_heads(Tile tile, const View& x) const {
    copy_rows(tile, x.row(b, t, first_head), x.leading[2],
              [&](int i) { return i < heads ? i : -1; });
  }

  // Calls body(Gathered) for each tile, up to the last slot that holds a key. The indices run two
  // tiles ahead, and with two stages the keys run one ahead. It ends with a barrier.
  template <class Body>
  FULMEN_DEVICE void for_each_tile(Body body) const {
    const int length = ceil_div(ceil_div(p.slots, S::kKeys), splits) * S::kKeys;
    const int begin = split * length, end = end_of_keys(begin, clamp(p.slots, 0, begin + length));
    const int tiles = ceil_div(end - begin, S::kKeys);
    const auto gathered = [&](int tile) -> Gathered {
      char* stage = shared_memory() + S::kStagesAt + tile % S::kStages * S::kStageBytes;
      return {{stage},
              {stage + (S::kIsLatent ? 0 : KeyTile::kBytes)},
              key_list(tile),
              begin + tile * S::kKeys};
    };
    const auto own_index = [&](int tile) {
      const int slot = slots().begin + tile * S::kKeys + thread_index();
      return thread_index() < S::kKeys && slot < slots().end ? index_in(slot) : Index{};
    };
    const auto publish = [&](int tile, Index index) {
      if (thread_index() < S::kKeys)
        key_list(tile)[thread_index()] =
            key_of(index, slots().begin + tile * S::kKeys + thread_index());
    };
    const auto gather = [&](int tile) {
      if (tile < tiles) {
        const Gathered to = gathered(tile);
        const auto pick = [&](int i) { return to.keys[i]; };
        copy_rows(to.k, p.k.row(b, 0, kv_head), p.k.leading[1], pick);
        if (!S::kIsLatent) copy_rows(to.v, p.v.row(b, 0, kv_head), p.v.leading[1], pick);
      }
      commit_copies();
    };

    publish(0, own_index(0));
    publish(1, own_index(1));
    sync_block();
    gather(0);
    FULMEN_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      wait_copies<0>();
      sync_block();  // this tile is whole, and everyone has left the last one
      if (S::kStages > 1) gather(tile + 1);
      const Index index = own_index(tile + 2);
      body(gathered(tile));
      publish(tile + 2, index);
      if (S::kStages == 1) {
        sync_block();
        gather(tile + 1);
      }
    }
    wait_copies<0>();
    sync_block();
  }

  const AttentionParams& p;
  int splits, split, row, b, t, kv_head, first_head, heads;

 private:
  FULMEN_DEVICE static int* key_list(int tile) {
    return reinterpret_cast<int*>(shared_memory() + S::kKeysAt) + tile % 3 * S::kKeys;
  }

  // What the loop over tiles needs, and has no registers for.
  struct Slots {
    int begin, end;  // of those in use
    int first_key, end_key, block_start, block_size;
  };

  FULMEN_DEVICE static Slots& slots() {
    return *reinterpret_cast<Slots*>(key_list(0) + 3 * S::kKeys);
  }

  // As it is loaded. Any arithmetic on it would wait for the load.
  struct Index {
    int low = -1, high = 0;
  };

  FULMEN_DEVICE Index index_in(int slot) const {
    const unsigned size = slots().block_size, listed = size == 1 ? slot : slot / size;
    const int* words = reinterpret_cast<const int*>(p.indices.row(b, t).from(listed).data);
    return {words[0], p.indices.dtype == Dtype::kInt64 ? words[1] : 0};
  }

  FULMEN_DEVICE int key_of(Index index, int slot) const {
    const unsigned size = slots().block_size;
    const int64_t key =
        int64_t{index.low} * size + (size == 1 ? 0 : slot % size) + slots().block_start;
    return index.high == 0 && index.low >= 0 && key >= slots().first_key && key < slots().end_key
               ? static_cast<int>(key)
               : -1;
  }

  // Early causal queries have few keys, and then many empty slots.
  FULMEN_DEVICE int end_of_keys(int begin, int end) const {
    if (thread_index() == 0) {
      const Span seen = p.visible(b, t);
      slots().begin = slots().end = begin;
      slots().first_key = seen.begin, slots().end_key = seen.end;
      slots().block_start = p.blocks(b, t).start, slots().block_size = p.block_size;
    }
    sync_block();
    int slot = end - 1 - thread_index();
    while (slot >= begin && key_of(index_in(slot), slot) < 0) slot -= S::kBlockThreads;
    slot = reduce_lanes<32>(slot, Larger{});
    if (lane_index() == 0) atomic_max(&slots().end, slot + 1);
    sync_block();
    return slots().end;
  }

  // Tile row i is row pick(i), or zeros if that is negative. Eight threads share a row.
  template <class Tile, class Pick>
  FULMEN_DEVICE static void copy_rows(Tile tile, Row origin, int64_t stride, Pick pick) {
    static_assert(Tile::kRows % (S::kBlockThreads / 8) == 0);
    const int column = thread_index() % 8 * 8;
    FULMEN_UNROLL
    for (int first = 0; first < Tile::kRows; first += S::kBlockThreads / 8) {
      const int row = first + thread_index() / 8, source = pick(row);
      const E* from = reinterpret_cast<const E*>(origin.data) + larger(source, 0) * stride + column;
      FULMEN_UNROLL
      for (int d = 0; d < Tile::kColumns; d += 64) {
        copy_async(tile.from_row(first).from_column(d).at(thread_index() / 8, column), from + d,
                   source < 0 ? 0 : 16);
      }
    }
  }
};

}  // namespace fulmen::cuda
