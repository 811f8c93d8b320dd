// Cuts a product into tiles and, where those are too few for the threads, slices of its depth.
//
// A kernel adds pieces of the depth in its own precision. Runs of pieces are then added in fp64,
// in a fixed order, so the error does not grow with the depth.
#pragma once

#include "csrc/cpu/matmul/dot_kernel.h"
#include "csrc/cpu/matmul/small_products.h"
#include "csrc/cpu/matmul/stream_kernel.h"
#include "csrc/cpu/matmul/thin_batch.h"
#include "csrc/cpu/matmul/tile_kernel.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Kernel>
class ProductDriver {
  using T = typename Kernel::T;

 public:
  // `cycles` are those of the whole product.
  ProductDriver(const Product& p, double cycles)
      : p_(p),
        cut_(cut(p, cycles)),
        tile_size_(cut_.rows * cut_.columns),
        // Short rows lie back to back, so that they are converted as one.
        stride_(cut_.columns <= 64 && !Kernel::kWritesWholeVectors
                    ? cut_.columns
                    : spaced_stride<T>(cut_.columns)),
        block_size_(round_up(cut_.rows, kLanes<T>) * spaced_stride<T>(cut_.columns)),
        scratch_(1, (p.input ? 2 : 1) * block_size_ +
                        Kernel::scratch_size(cut_.rows, cut_.columns, cut_.depth)) {
    if (cut_.slices > 1 || cut_.pieces > kRun) {
      totals_ = {cut_.slices > 1 ? cut_.tiles * cut_.slices : thread_count(), tile_size_};
    }
  }

  void run() const {
    const int64_t units = cut_.tiles * cut_.slices, per_task = ceil_div(units, cut_.tasks);
    run_tasks(ceil_div(units, per_task), [&](int64_t task, int thread) {
      const Kernel kernel(p_, cut_.rows, cut_.depth,
                          scratch_.of(thread) + (p_.input ? 2 : 1) * block_size_);
      const Span own{task * per_task, std::min(units, (task + 1) * per_task)};
      for (int64_t i = own.begin, work = 0; i < own.end; ++i) {
        if (work > kWorkPerCheck) check_interrupt(), work = 0;
        int64_t index = i;
        const int64_t slice = take_digit(index, cut_.slices);
        run_slice(kernel, index, slice, thread);
        work += (tile_size_ + 64) * (cut_.depth + 1) * std::min(cut_.pieces + 1, kRun);
      }
    });
    if (cut_.slices == 1) return;
    run_tasks(cut_.tiles, [&](int64_t index, int thread) {
      const Tile tile = tile_at(index);
      double* totals = &totals_[index * cut_.slices * tile_size_];
      for (int64_t slice = 1; slice < cut_.slices; ++slice) {
        for (int64_t i = 0; i < tile.m * tile.n; ++i) totals[i] += totals[slice * tile_size_ + i];
      }
      finish_totals(tile, totals, thread);
    });
  }

 private:
  static constexpr int64_t kRun = 32;
  static constexpr double kCyclesPerTask = 10'000;
  static constexpr int64_t kWorkPerCheck = 1 << 20;  // multiply-adds between looks for Ctrl-C

  struct Cut {
    int64_t rows, columns, depth;  // of a whole tile and piece
    int64_t row_tiles, column_tiles, tiles, pieces_per_k, pieces, slices, tasks;
  };

  struct Tile {
    int64_t m, n;
    MatrixView a, b, input, out;
  };

  static Cut cut(const Product& p, double cycles) {
    const int64_t batches = p.batch.count(), sums = p.summed.count();
    const auto tasks = static_cast<int64_t>(std::clamp(cycles / kCyclesPerTask, 1.0, 0x1p20));
    const int64_t threads = std::min<int64_t>(thread_count(), tasks);

    Cut c{};
    c.pieces_per_k = std::max<int64_t>(ceil_div(p.k, Kernel::kDepth), 1);
    // A last piece of a few elements would cost a whole pass over the sums.
    c.depth = std::min(p.k, round_up(ceil_div(p.k, c.pieces_per_k), Kernel::kDepth / 4));
    c.pieces = p.k == 0 || sums == 0 ? 0 : c.pieces_per_k * sums;
    c.row_tiles = ceil_div(p.m, Kernel::kMaxRows);
    c.column_tiles = ceil_div(p.n, Kernel::kMaxColumns);
    const auto uneven = [&] {
      const int64_t tiles = batches * c.row_tiles * c.column_tiles;
      return threads > 1 && tiles < 4 * threads && tiles % threads != 0;
    };
    // Smaller tiles pack their operands more often, so a long depth is sliced instead.
    while (uneven() && c.pieces < 2 * kRun) {
      const int64_t rows = p.m / c.row_tiles, columns = p.n / c.column_tiles;
      if (columns > rows && columns >= 2 * std::max<int64_t>(Kernel::kColumnStep, 8)) {
        ++c.column_tiles;
      } else if (rows >= 4 * kRegisterRows) {
        ++c.row_tiles;
      } else {
        break;
      }
    }
    c.rows = std::min(p.m, round_up(ceil_div(p.m, c.row_tiles), Kernel::kRowStep));
    c.columns = std::min(p.n, round_up(ceil_div(p.n, c.column_tiles), Kernel::kColumnStep));
    c.row_tiles = ceil_div(p.m, c.rows);
    c.column_tiles = ceil_div(p.n, c.columns);
    c.tiles = batches * c.row_tiles * c.column_tiles;
    c.slices = uneven() && !p.rows_are_independent
                   ? clamp(c.pieces / 2, 1, ceil_div(4, c.tiles) * threads)
                   : 1;
    if (c.slices > threads) c.slices -= c.slices % threads;
    c.tasks = std::min(tasks, 32 * threads);
    return c;
  }

  FULMEN_INLINE Tile tile_at(int64_t index) const {
    const int64_t column = take_digit(index, cut_.column_tiles) * cut_.columns;
    const int64_t row = take_digit(index, cut_.row_tiles) * cut_.rows;
    const Offsets at = p_.batch.offsets(index);
    return {std::min(cut_.rows, p_.m - row),
            std::min(cut_.columns, p_.n - column),
            p_.a.shifted(at.a + row * p_.a.row_stride),
            p_.b.shifted(at.b + column * p_.b.column_stride),
            p_.input ? p_.input.shifted(at.input).at(row, column) : MatrixView{},
            p_.out.shifted(at.out + row * p_.out.row_stride + column * p_.out.column_stride)};
  }

  Matrix<T> sums_of(int thread) const { return {scratch_.of(thread), stride_}; }

  // The last piece's sums go to `last`, and have its `from` added.
  FULMEN_INLINE void add_pieces(const Kernel& kernel, const Tile& tile, Span pieces, Sums<T> last,
                                int thread) const {
    if (pieces.size() == 1 && cut_.pieces == 1) {
      return kernel.add(tile.a, tile.b, tile.m, tile.n, p_.k, last);
    }
    for (int64_t i = 0; i < tile.m && pieces.empty(); ++i) {
      for_each_vector<T>(tile.n, [&](auto at) { last.put(i, at, Vec<T>{}); });
    }
    Sums<T> sums{sums_of(thread), last.from};
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece, sums.from = sums.to) {
      int64_t index = piece;
      const int64_t first = take_digit(index, cut_.pieces_per_k) * cut_.depth;
      const Offsets at = p_.summed.offsets(index);
      if (piece + 1 == pieces.end) sums.to = last.to;
      kernel.add(tile.a.shifted(at.a).at(0, first), tile.b.shifted(at.b).at(first, 0), tile.m,
                 tile.n, std::min(cut_.depth, p_.k - first), sums);
    }
  }

  // A bias is one row for all.
  Matrix<T> input_of(const Tile& tile, int thread) const {
    const bool one_row = tile.input.row_stride == 0;
    T* room = scratch_.of(thread) + block_size_;
    Matrix<T> rows{room, spaced_stride<T>(tile.n)};
    if constexpr (Kernel::kWritesWholeVectors) {
      read_block(tile.input, one_row ? 1 : tile.m, tile.n, rows);
    } else {
      rows = as_rows(tile.input, one_row ? 1 : tile.m, tile.n, room);
    }
    return {rows.data, one_row ? 0 : rows.stride};
  }

  FULMEN_INLINE void run_slice(const Kernel& kernel, int64_t index, int64_t slice,
                               int thread) const {
    const Tile tile = tile_at(index);
    const Matrix<T> sums = sums_of(thread);
    if (cut_.slices == 1 && cut_.pieces <= kRun) {
      // Where it can, the kernel adds the input and writes the result itself. Behind several
      // pieces, a large input would take the rounding of each.
      const bool is_plain = p_.alpha == 1 && (!tile.input || (p_.beta == 1 && cut_.pieces <= 2));
      const Matrix<T> out = in_place<T>(tile.out, tile.n);
      const bool is_direct = is_plain && out.data && !Kernel::kWritesWholeVectors;
      const Matrix<T> added = is_plain && tile.input ? input_of(tile, thread) : Matrix<T>{};
      add_pieces(kernel, tile, {0, cut_.pieces}, {is_direct ? out : sums, added}, thread);
      if (!is_direct) is_plain ? write_block(sums, tile.m, tile.n, tile.out) : finish(tile, thread);
      return;
    }
    const int64_t end = cut_.pieces * (slice + 1) / cut_.slices;
    double* totals =
        &totals_[(cut_.slices > 1 ? index * cut_.slices + slice : thread) * tile_size_];
    fill(totals, tile.m * tile.n, 0.0);
    for (int64_t piece = cut_.pieces * slice / cut_.slices; piece < end; piece += kRun) {
      check_interrupt();
      add_pieces(kernel, tile, {piece, std::min(end, piece + kRun)}, {sums, {}}, thread);
      for (int64_t i = 0; i < tile.m; ++i) {
        for (int64_t j = 0; j < tile.n; ++j) totals[i * tile.n + j] += sums[i][j];
      }
    }
    if (cut_.slices == 1) finish_totals(tile, totals, thread);
  }

  void finish_totals(const Tile& tile, const double* totals, int thread) const {
    for (int64_t i = 0; i < tile.m; ++i) {
      convert(totals + i * tile.n, 1, sums_of(thread)[i], 1, tile.n);
    }
    finish(tile, thread);
  }

  void finish(const Tile& tile, int thread) const {
    const auto alpha = static_cast<T>(p_.alpha), beta = static_cast<T>(p_.beta);
    const Matrix<T> sums = sums_of(thread), out = in_place<T>(tile.out, tile.n);
    const Matrix<T> input = tile.input ? input_of(tile, thread) : Matrix<T>{};
    for (int64_t i = 0; i < tile.m; ++i) {
      T *row = sums[i], *to = out.data ? out[i] : row, *added = input.data ? input[i] : nullptr;
      for_each_vector<T>(tile.n, [=](auto at) {
        at.store(to, added ? at.load(row) * alpha + at.load(added) * beta : at.load(row) * alpha);
      });
    }
    if (!out.data) write_block(sums, tile.m, tile.n, tile.out);
  }

  const Product& p_;
  Cut cut_;
  int64_t tile_size_, stride_, block_size_;
  Scratch<T> scratch_;  // the sums, the input, and the kernel's own
  Buffer<double> totals_;
};

// Takes the kernel that should be soonest done, on the product or on its transpose.
template <class T>
void product_in(const Product& p) {
  if (p.rows_are_independent) {  // dots are fast for one row and for many
    const double cycles = (p.m + 2.0) * p.n * p.k * p.batch.count() / (2 * kLanes<T>);
    const SerialIfSmall serial(cycles);
    return ProductDriver<DotKernel<T>>(p, cycles).run();
  }
  const Product flipped = p.transposed();
  const double cycles[] = {TileKernel<T>::cycles(p),   TileKernel<T>::cycles(flipped),
                           DotKernel<T>::cycles(p),    DotKernel<T>::cycles(flipped),
                           StreamKernel<T>::cycles(p), StreamKernel<T>::cycles(flipped)};
  const int64_t best = std::min_element(cycles, std::end(cycles)) - cycles;
  const Product& own = best % 2 ? flipped : p;
  // Moving the bytes, and starting on each entry, cost the same under any kernel.
  const double moving = 0.1 * (1.0 * (p.m + p.n) * p.k + 1.0 * p.m * p.n) + 100;
  const double all = (cycles[best] + moving) * p.batch.count() * p.summed.count();
  const SerialIfSmall serial(all);
  if (best / 2 == 1) return ProductDriver<DotKernel<T>>(own, all).run();
  if (best / 2 == 2) return ProductDriver<StreamKernel<T>>(own, all).run();
  // Pairs of bf16 are not worth their packing in a product that is bound by memory.
  const bool pairs = p.a.dtype == p.b.dtype && p.k > kSmallSide;
  with_word<T>(pairs ? p.a.dtype : Dtype::kAbsent,
               [&](auto word) { ProductDriver<TileKernel<decltype(word)>>(own, all).run(); });
}

// The output must not be empty.
inline void product(const Product& p) {
  if (sums_thin_products(p)) return join_depths(p, product);
  if (shares_large_left(p)) return join_columns(p, product);
  if (p.batch.size() == 1 && shares_large_left(p.transposed())) return product(p.transposed());
  if (p.out.dtype == Dtype::kFloat64) return product_in<double>(p);
  if (is_batch_of_small(p)) return small_products(p);
  if (p.batch.size() == 1 && is_batch_of_small(p.transposed())) {
    return small_products(p.transposed());
  }
  product_in<float>(p);
}

}  // namespace fulmen::cpu::FULMEN_ISA
