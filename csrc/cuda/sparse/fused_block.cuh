// What the fused kernels share: a block's tiles, the loop that gathers its keys, and two products.
#pragma once

#include "csrc/cuda/fragments.cuh"
#include "csrc/cuda/sparse/work_items.cuh"

namespace fulmen::cuda {

template <class E>
FULMEN_DEVICE void store_pair(E* to, float first, float second) {
  *reinterpret_cast<uint32_t*>(to) = to_pair<E>(first, second);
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

// NaN if any of a lane's sums is not finite, and else 0.
template <class Acc>
FULMEN_DEVICE float junk_in(Acc& sums) {
  float junk = 0;
  Acc::for_each([&](int i, int j) { junk += sums.at(i, j) * 0; });
  return junk;
}

// A warp's part of a tile of rows × keys. A lane has two rows, i, and two neighbouring keys of each
// eight, j.
template <class S>
struct WarpLogits {
  static constexpr int kLaneKeys = S::kWarpKeys / 4;

  FULMEN_DEVICE static int part() { return warp_index() % S::kKeyParts; }
  FULMEN_DEVICE static int first_row() { return warp_index() / S::kKeyParts * 16; }
  FULMEN_DEVICE static int row(int i) { return first_row() + 8 * i + lane_row(); }
  FULMEN_DEVICE static int key(int j) {
    return part() * S::kWarpKeys + j / 2 * 8 + lane_column() + j % 2;
  }

  // The products of the rows with the keys' first channels.
  template <class Rows, class Keys>
  FULMEN_DEVICE WarpLogits(Rows rows, Keys keys) {
    using E = typename Rows::Element;
    const auto add_channels = [&](int first) {
      const Rows a = rows.from_column(first);
      const Keys b = keys.from_column(first);
      FULMEN_UNROLL
      for (int d = 0; d < 64; d += 32) {
        const auto low = load_left<Depth::kAlongRows>(a, first_row(), d);
        const auto high = load_left<Depth::kAlongRows>(a, first_row(), d + 16);
        FULMEN_UNROLL
        for (int n = 0; n < kLaneKeys / 2; ++n) {
          uint32_t right[4];  // eight keys, by 32 channels
          load_quarters<Depth::kAlongRows>(right, b.from_row(8 * n), part() * S::kWarpKeys,
                                           d + lane_index() / 8 * 8);
          mma<E>(values[n], low.parts, right[0], right[1]);
          mma<E>(values[n], high.parts, right[2], right[3]);
        }
      }
    };
    if constexpr (S::kTakesRuns && S::kPass == FusedPass::kForward && Rows::kColumns == 128) {
      add_channels(0), add_channels(64);
    } else {  // there are no registers to unroll it
      FULMEN_NO_UNROLL
      for (int first = 0; first < Rows::kColumns; first += 64) add_channels(first);
    }
  }

  FULMEN_DEVICE float& at(int i, int j) { return values[j / 2][2 * i + j % 2]; }

  template <class Tile>
  FULMEN_DEVICE void store(Tile to, int first_column = 0) {
    FULMEN_UNROLL
    for (int j = 0; j < kLaneKeys; j += 2) {
      store_pair(to.at(row(0), first_column + key(j)), at(0, j), at(0, j + 1));
      store_pair(to.from_row(8).at(row(0), first_column + key(j)), at(1, j), at(1, j + 1));
    }
  }

  float values[kLaneKeys / 2][4] = {};
};

template <class E, class S>
struct FusedBlock {
  using QueryTile = SharedTile<E, S::kRows, S::kDim>;
  using GradOutTile = SharedTile<E, S::kRows, S::kValueDim>;
  using KeyTile = SharedTile<E, S::kKeys, S::kDim>;
  using WeightTile = SharedTile<E, S::kRows, S::kWeightColumns>;

  struct Gathered {
    KeyTile k, v;  // zeros for a key that is not read
    const int* list;
    int first_place;
  };

  FULMEN_DEVICE static QueryTile q() { return {shared_memory()}; }
  FULMEN_DEVICE static GradOutTile grad_out() { return {shared_memory() + S::kGradOutAt}; }
  FULMEN_DEVICE static WeightTile weights() { return {shared_memory() + S::kWeightsAt}; }
  // kKeyParts + 1 arrays, with a value for each row.
  FULMEN_DEVICE static float* per_row(int array) {
    return reinterpret_cast<float*>(shared_memory() + S::kPerRowAt) + array * S::kRows;
  }

  // Starts to copy the block's rows of a [B,Sq,Ha,dim] tensor. They land before the first tile.
  template <class Tile>
  FULMEN_DEVICE void load_rows(Tile tile, const View& x) const {
    copy_rows(tile, [&](int pass) {
      const int i = row_of(pass);
      const bool has = item.has(i);
      return Source{
          x.row(item.b, item.query(has ? i : 0), item.head(has ? i : 0)).data + own_bytes(), has};
    });
  }

  // Calls body(Gathered) for each tile of the list. The list runs two tiles ahead, and with two
  // stages the keys run one ahead. It ends with a barrier.
  template <class Body>
  FULMEN_DEVICE void for_each_tile(Body body) const {
    using Fetched = typename WorkItem<S>::Fetched;
    const int tiles = ceil_div(item.count_places(), S::kKeys);
    const auto gathered = [&](int tile) -> Gathered {
      char* stage = shared_memory() + S::kStagesAt + tile % S::kStages * S::kStageBytes;
      return {{stage}, {stage + (S::kIsLatent ? 0 : KeyTile::kBytes)}, list(tile), tile * S::kKeys};
    };
    const auto fetch = [&](int tile) {
      return thread_index() < S::kKeys ? item.fetch(tile * S::kKeys + thread_index()) : Fetched{};
    };
    const auto publish = [&](int tile, Fetched fetched) {
      if (thread_index() >= S::kKeys) return;
      item.publish(list(tile) + thread_index(), tile * S::kKeys + thread_index(), fetched);
    };
    const auto origin = [&](const View& x) {
      return x.data + (item.b * x.leading[0] + item.kv_head * x.leading[2]) * sizeof(E) +
             own_bytes();
    };
    const char *keys = origin(p.k), *values = origin(p.v);
    const auto gather = [&](int tile) {
      if (tile < tiles) {
        const Gathered to = gathered(tile);
        int rows[S::kKeys / kRowStep];
        FULMEN_UNROLL
        for (int pass = 0; pass < S::kKeys / kRowStep; ++pass) rows[pass] = to.list[row_of(pass)];
        const auto copy = [&](KeyTile tile, const char* from, int64_t stride) {
          copy_rows(tile, [&](int pass) {
            return Source{from + static_cast<uint32_t>(larger(rows[pass], 0)) * stride,
                          rows[pass] >= 0};
          });
        };
        copy(to.k, keys, p.k.leading[1] * sizeof(E));
        if (!S::kIsLatent) copy(to.v, values, p.v.leading[1] * sizeof(E));
      }
      commit_copies();
    };

    publish(0, fetch(0));
    publish(1, fetch(1));
    sync_block();
    gather(0);
    FULMEN_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      wait_copies<0>();
      sync_block();  // this tile is whole, and everyone has left the last one
      if (S::kStages > 1) gather(tile + 1);
      const Fetched ahead = fetch(tile + 2);
      body(gathered(tile));
      publish(tile + 2, ahead);
      if (S::kStages == 1) {
        sync_block();
        gather(tile + 1);
      }
    }
    wait_copies<0>();
    sync_block();
  }

  const AttentionParams& p;
  WorkItem<S> item;

 private:
  FULMEN_DEVICE static int* list(int tile) {
    return reinterpret_cast<int*>(shared_memory() + S::kListsAt) + tile % 3 * S::kListInts;
  }

  struct Source {
    const char* data;
    bool is_read;
  };

  // Eight threads share a row, so a thread has 16 of each 128 bytes of one row in each pass.
  static constexpr int kRowStep = S::kBlockThreads / 8;
  FULMEN_DEVICE static int row_of(int pass) { return pass * kRowStep + thread_index() / 8; }
  FULMEN_DEVICE static int own_bytes() { return thread_index() % 8 * 16; }

  // This thread's part of a pass comes from source_of(pass), or is zeros.
  template <class Tile, class SourceOf>
  FULMEN_DEVICE static void copy_rows(Tile tile, SourceOf source_of) {
    static_assert(Tile::kRows % kRowStep == 0);
    FULMEN_UNROLL
    for (int pass = 0; pass < Tile::kRows / kRowStep; ++pass) {
      const Source source = source_of(pass);
      FULMEN_UNROLL
      for (int d = 0; d < Tile::kColumns; d += 64) {
        const Tile to = tile.from_row(pass * kRowStep).from_column(d);
        copy_async_if(source.is_read, to.at(row_of(0), own_bytes() / sizeof(E)),
                      source.data + d * sizeof(E));
      }
    }
  }
};

template <class S>
using ScheduleOf = typename WorkItem<S>::Schedule;

}  // namespace fulmen::cuda
