// Tiles in shared memory, and the pipeline that fills the next ones while one is multiplied.
#pragma once

#include "csrc/cuda/block.cuh"
#include "csrc/matmul.h"

namespace fulmen::cuda {

// One head of a [B,S,heads,D] tensor, from a position on.
FULMEN_DEVICE MatrixView head_of(const View& x, int64_t b, int64_t position, int64_t head) {
  return {x.row(b, position, head).data, x.dtype, x.leading[1], x.stride};
}

// The 16-byte chunks of a row are permuted by its number, so that a column of them, which is what
// ldmatrix reads, lies in eight different banks.
template <class E, int Rows, int Columns>
struct SharedTile {
  using Element = E;
  static constexpr int kRows = Rows, kColumns = Columns, kBytes = Rows * Columns * sizeof(E);
  static constexpr int kPerChunk = 16 / sizeof(E), kChunks = Columns / kPerChunk;
  static_assert(kChunks % 8 == 0);

  char* data;

  FULMEN_DEVICE E* at(unsigned row, unsigned column) const {
    const unsigned chunk = column / kPerChunk ^ row % 8;
    return reinterpret_cast<E*>(data + (row * kChunks + chunk) * 16) + column % kPerChunk;
  }

  // The permutation repeats every 8 rows and every 128 bytes. A part that starts at a multiple of
  // those is a constant offset away, which takes no address register.
  FULMEN_DEVICE SharedTile from_row(int row) const { return {data + row * kChunks * 16}; }
  FULMEN_DEVICE SharedTile from_column(int column) const { return {data + column * sizeof(E)}; }
};

// Starts to copy from rows that are contiguous and aligned to 16 bytes. What lies outside
// rows × columns is not read, and becomes 0.
template <int Threads, class Tile>
FULMEN_DEVICE void load_aligned(Tile tile, const typename Tile::Element* from, int64_t stride,
                                int64_t rows, int64_t columns) {
  constexpr int kRowStep = Threads / Tile::kChunks;
  static_assert(Tile::kRows % kRowStep == 0);
  const int column = thread_index() % Tile::kChunks * Tile::kPerChunk;
  const int bytes = clamp(columns - column, 0, Tile::kPerChunk) * sizeof *from;
  const int valid_rows = bytes > 0 ? clamp(rows, 0, Tile::kRows) : 0;
  const int own_row = thread_index() / Tile::kChunks;
  const auto* source = from + own_row * stride + column;
  FULMEN_UNROLL
  for (int first = 0; first < Tile::kRows; first += kRowStep, source += kRowStep * stride) {
    const bool valid = own_row < valid_rows - first;
    auto* to = tile.from_row(first / 8 * 8).at(first % 8 + own_row, column);
    copy_async(to, valid ? source : from, valid ? bytes : 0);
  }
}

// A thread's part in copying whole, aligned rows: 16 bytes of one row in each *pass*. The hot loops
// take this way, which costs four instructions for a pass.
template <int Threads, class Tile>
struct RowCopy {
  static constexpr int kRowStep = Threads / Tile::kChunks, kPasses = Tile::kRows / kRowStep;
  static_assert(Tile::kRows % kRowStep == 0);

  FULMEN_DEVICE static int column() { return thread_index() % Tile::kChunks * Tile::kPerChunk; }
  FULMEN_DEVICE static int row(int pass) {
    return pass * kRowStep + thread_index() / Tile::kChunks;
  }

  // From a matrix's first element to this thread's, which is what `from` points to below.
  FULMEN_DEVICE static int64_t offset(int64_t stride) { return row(0) * stride + column(); }

  // A row for which is_read(pass) is false becomes 0.
  template <class IsRead>
  FULMEN_DEVICE static void start_where(Tile tile, const typename Tile::Element* from,
                                        int64_t stride, IsRead is_read) {
    FULMEN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass, from += kRowStep * stride) {
      const int first = pass * kRowStep;
      copy_async_if(is_read(pass), tile.from_row(first / 8 * 8).at(first % 8 + row(0), column()),
                    from);
    }
  }

  FULMEN_DEVICE static void start(Tile tile, const typename Tile::Element* from, int64_t stride,
                                  int rows) {
    start_where(tile, from, stride, [&](int pass) { return pass * kRowStep < rows - row(0); });
  }
};

template <class E>
FULMEN_DEVICE bool is_aligned(MatrixView from) {
  return from.dtype == kDtype<E> && from.column_stride == 1 &&
         (reinterpret_cast<uintptr_t>(from.data) | from.row_stride * sizeof(E)) % 16 == 0;
}

// The slow way, without overlap, for a matrix that is strided, misaligned or of another dtype. Tile
// row i is its row pick(i), or zeros if that is negative.
template <int Threads, class Tile, class Pick>
FULMEN_DEVICE void load_by_element(Tile tile, MatrixView from, int64_t columns, Pick pick) {
  using E = typename Tile::Element;
  FULMEN_NO_UNROLL
  for (int i = thread_index(); i < Tile::kRows * Tile::kColumns; i += Threads) {
    const int row = i / Tile::kColumns, column = i % Tile::kColumns;
    const int64_t source = column < columns ? pick(row) : -1;
    *tile.at(row, column) =
        narrow<E>(source < 0 ? 0 : read<Accumulator<E>>(from.row(source), column));
  }
}

// The first rows × columns of any matrix.
template <int Threads, class Tile>
FULMEN_DEVICE void load_tile(Tile tile, MatrixView from, int64_t rows, int64_t columns) {
  using E = typename Tile::Element;
  if (is_aligned<E>(from)) {
    load_aligned<Threads>(tile, reinterpret_cast<const E*>(from.data), from.row_stride, rows,
                          columns);
  } else {
    load_by_element<Threads>(tile, from, columns, [&](int row) { return row < rows ? row : -1; });
  }
}

// Tile row i is row pick(i) of `from`, or zeros if that is negative.
template <class Tile, class Pick>
FULMEN_DEVICE void gather_tile(Tile tile, MatrixView from, int64_t columns, Pick pick) {
  using E = typename Tile::Element;
  if (!is_aligned<E>(from)) return load_by_element<kThreads>(tile, from, columns, pick);
  const int column = thread_index() % Tile::kChunks * Tile::kPerChunk;
  const int bytes = clamp(columns - column, 0, Tile::kPerChunk) * sizeof(E);
  const E* origin = reinterpret_cast<const E*>(from.data);
  FULMEN_UNROLL
  for (int first = 0; first < Tile::kRows; first += kThreads / Tile::kChunks) {
    const int row = first + thread_index() / Tile::kChunks;
    const int64_t source = bytes > 0 ? pick(row) : -1;
    copy_async(tile.at(row, column),
               source < 0 ? origin : origin + source * from.row_stride + column,
               source < 0 ? 0 : bytes);
  }
}

// The same as pipeline(), below, for a caller that has loops of its own. load(stage) is called for
// each step in order, and does nothing after the last.
template <int Stages, class Load>
class Stream {
 public:
  FULMEN_DEVICE explicit Stream(Load load) : load_(load) {
    FULMEN_NO_UNROLL
    for (int stage = 0; stage < Stages - 1; ++stage) load_(stage), commit_copies();
  }

  // The stage that holds the next step.
  FULMEN_DEVICE int next() {
    wait_copies<Stages - 2>();
    sync_block();
    load_(stage_), commit_copies();
    return stage_ = stage_ == Stages - 1 ? 0 : stage_ + 1;
  }

 private:
  Load load_;
  int stage_ = Stages - 1;
};

template <int Stages, class Load>
FULMEN_DEVICE Stream<Stages, Load> stream_of(Load load) {
  return Stream<Stages, Load>(load);
}

// Runs load(step, stage), then compute(step, stage), with the loads Stages - 1 steps ahead.
template <int Stages, class Load, class Compute>
FULMEN_DEVICE void pipeline(int steps, Load load, Compute compute) {
  FULMEN_NO_UNROLL
  for (int step = 1 - Stages; step < steps; ++step) {
    if (step >= 0) {
      wait_copies<Stages - 2>();
      sync_block();  // this step's tiles are whole, and everyone has left the last step's
    }
    const int ahead = step + Stages - 1;
    if (ahead < steps) load(ahead, ahead % Stages);
    commit_copies();
    if (step >= 0) compute(step, step % Stages);
  }
  sync_block();  // the caller may now reuse the stages
}

}  // namespace fulmen::cuda
