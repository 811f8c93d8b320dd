// A warp's product in registers. fp16 and bf16 run on tensor cores. fp32 and fp64 use ordinary
// multiply-adds with the same layout of sums, so one kernel serves all four.
//
// Lane 4g + t holds, of each 16×8 sums, rows g and g + 8 at columns 2t and 2t + 1.
#pragma once

#include "csrc/cuda/shared_tile.cuh"

namespace fulmen::cuda {

FULMEN_DEVICE int lane_row() { return lane_index() / 4; }
FULMEN_DEVICE int lane_column() { return lane_index() % 4 * 2; }

// The depth of one fragment.
template <class E>
inline constexpr int kStep = kOnTensorCores<E> ? 16 : 1;

// 16 rows × kStep of the left operand.
template <class E>
struct LeftFragment {
  std::conditional_t<kOnTensorCores<E>, uint32_t[4], E[2]> parts;
};

// kStep × 16 columns of the right operand.
template <class E>
struct RightFragment {
  std::conditional_t<kOnTensorCores<E>, uint32_t, E> parts[4];
};

// Whether a tile's rows run along the depth (the inner dimension), or across it.
enum class Depth { kAlongRows, kDownColumns };

template <Depth Layout, class Tile>
FULMEN_DEVICE auto* element_at(Tile tile, int outer, int depth) {
  return Layout == Depth::kAlongRows ? tile.at(outer, depth) : tile.at(depth, outer);
}

// This lane's row of the 8×8 matrix at (outer, depth).
template <Depth Layout, class Tile>
FULMEN_DEVICE void load_quarters(uint32_t (&to)[4], Tile tile, int outer, int depth) {
  constexpr bool kDown = Layout == Depth::kDownColumns;
  const int row = lane_index() % 8;
  load_matrices<kDown>(to, kDown ? tile.at(depth + row, outer) : tile.at(outer + row, depth));
}

template <Depth Layout, class Tile>
FULMEN_DEVICE auto load_left(Tile tile, int row, int depth) {
  LeftFragment<typename Tile::Element> a;
  if constexpr (kOnTensorCores<typename Tile::Element>) {
    const int quarter = lane_index() / 8;
    load_quarters<Layout>(a.parts, tile, row + quarter % 2 * 8, depth + quarter / 2 * 8);
  } else {
    FULMEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      a.parts[i] = *element_at<Layout>(tile, row + lane_row() + i * 8, depth);
    }
  }
  return a;
}

template <Depth Layout, class Tile>
FULMEN_DEVICE auto load_right(Tile tile, int column, int depth) {
  RightFragment<typename Tile::Element> b;
  if constexpr (kOnTensorCores<typename Tile::Element>) {
    const int quarter = lane_index() / 8;
    load_quarters<Layout>(b.parts, tile, column + quarter / 2 * 8, depth + quarter % 2 * 8);
  } else {
    FULMEN_UNROLL
    for (int i = 0; i < 4; ++i) {
      b.parts[i] = *element_at<Layout>(tile, column + lane_column() + i / 2 * 8 + i % 2, depth);
    }
  }
  return b;
}

// Zeroes the elements whose bit is clear. `words` has one word for each row if the bits run along
// the depth, or else one for each depth. The fragment's bits begin at `first`.
//
// For tensor cores a shift brings this lane's bit to the top of each byte, from where one
// instruction spreads two of them over a register's two elements.
template <Depth BitsRun, class E>
FULMEN_DEVICE LeftFragment<E> masked(LeftFragment<E> a, const uint32_t* words, int first) {
  constexpr bool kByRow = BitsRun == Depth::kAlongRows;
  FULMEN_UNROLL
  for (int i = 0; i < 2; ++i) {
    if constexpr (!kOnTensorCores<E>) {
      const int row = lane_row() + i * 8;
      a.parts[i] = (kByRow ? words[row] >> first : words[0] >> (first + row)) & 1 ? a.parts[i] : 0;
    } else {
      const int word = (kByRow ? lane_row() : lane_column()) + i * 8;
      const int shift = 7 - (kByRow ? lane_column() : lane_row());
      const uint32_t low = words[word] << shift;
      const uint32_t high = kByRow ? words[word] << (shift - 1) : words[word + 1] << shift;
      FULMEN_UNROLL
      for (int byte = 0; byte < 2; ++byte) {
        a.parts[kByRow ? i + 2 * byte : 2 * i + byte] &=
            spread_top_bits(low, high, first / 8 + byte);
      }
    }
  }
  return a;
}

// A warp's Rows × Columns sums. Each lane holds kLaneRows × kLaneColumns of them.
template <class T, int Rows, int Columns>
struct Accumulators {
  static constexpr int kLeft = Rows / 16, kRight = Columns / 16;  // fragments
  static constexpr int kLaneRows = Rows / 8, kLaneColumns = Columns / 4;

  T values[kLeft][2 * kRight][4] = {};

  FULMEN_DEVICE T& at(int i, int j) { return values[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  FULMEN_DEVICE static int row(int i) { return i * 8 + lane_row(); }
  FULMEN_DEVICE static int column(int j) { return j / 2 * 8 + lane_column() + j % 2; }

  template <class Body>
  FULMEN_DEVICE static void for_each(Body body) {
    FULMEN_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      FULMEN_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) body(i, j);
    }
  }

  // Adds one fragment's rows times all the columns.
  template <class E>
  FULMEN_DEVICE void add(int left, const LeftFragment<E>& a, const RightFragment<E> (&b)[kRight]) {
    FULMEN_UNROLL
    for (int n = 0; n < 2 * kRight; ++n) {
      const auto b0 = b[n / 2].parts[n % 2 * 2], b1 = b[n / 2].parts[n % 2 * 2 + 1];
      if constexpr (kOnTensorCores<E>) {
        mma<E>(values[left][n], a.parts, b0, b1);
      } else {
        FULMEN_UNROLL
        for (int i = 0; i < 4; ++i) values[left][n][i] += a.parts[i / 2] * (i % 2 ? b1 : b0);
      }
    }
  }

  // Adds the product of a's rows from `first_row` and b's columns from `first_column`.
  template <Depth LeftLayout, Depth RightLayout, class Left, class Right>
  FULMEN_DEVICE void add_tiles(Left a, int first_row, Right b, int first_column, int depth) {
    using E = typename Left::Element;
    RightFragment<E> right[kRight];
    FULMEN_UNROLL
    for (int j = 0; j < kRight; ++j) {
      right[j] = RightLayout == Depth::kAlongRows
                     ? load_right<RightLayout>(b.from_row(j * 16), first_column, depth)
                     : load_right<RightLayout>(b, first_column + j * 16, depth);
    }
    FULMEN_UNROLL
    for (int i = 0; i < kLeft; ++i) {
      add(i,
          LeftLayout == Depth::kAlongRows
              ? load_left<LeftLayout>(a.from_row(i * 16), first_row, depth)
              : load_left<LeftLayout>(a, first_row + i * 16, depth),
          right);
    }
  }
};

// Calls body(d) for each fragment of a tile's depth that begins before `used`.
template <class E, int TileDepth, class Body>
FULMEN_DEVICE void for_each_step(int64_t used, Body body) {
  if constexpr (kOnTensorCores<E>) {
    if (used > TileDepth - kStep<E>) {  // the usual case, as one straight run of instructions
      FULMEN_UNROLL
      for (int d = 0; d < TileDepth; d += kStep<E>) body(d);
      return;
    }
  }
  const int end = smaller<int64_t>(used, TileDepth);
  FULMEN_NO_UNROLL
  for (int d = 0; d < end; d += kStep<E>) body(d);
}

// Runs body(sums). In fp32 and fp64 it gets fresh sums, which are then added to the old ones: a
// long product is so summed in blocks. Tensor cores have no registers to spare for that.
template <class E, class S, class Body>
FULMEN_DEVICE void add_block(S& sums, Body body) {
  if constexpr (kOnTensorCores<E>) {
    body(sums);
  } else {
    S fresh;
    body(fresh);
    S::for_each([&](int i, int j) { sums.at(i, j) += fresh.at(i, j); });
  }
}

}  // namespace fulmen::cuda
