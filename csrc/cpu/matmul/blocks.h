// Moves blocks between a matrix, of any float type and strides, and row-major scratch memory.
#pragma once

#include "csrc/cpu/tile/pack.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
constexpr Dtype kDtypeOf = sizeof(T) == 8 ? Dtype::kFloat64 : Dtype::kFloat32;

inline bool runs_down_columns(MatrixView matrix, int64_t rows) {
  return rows > 1 && matrix.row_stride == 1 && matrix.column_stride != 1;
}

// A single column has no stride of its own.
inline bool runs_along_rows(MatrixView matrix, int64_t columns) {
  return matrix.column_stride == 1 || columns == 1;
}

// Roughly what it adds, for each element, to move a matrix to or from rows.
inline double cycles_to_read(MatrixView matrix, int64_t rows, int64_t columns) {
  if (runs_along_rows(matrix, columns)) return 0;
  return runs_down_columns(matrix, rows) ? 0.3 * std::max(1.0, 8.0 / rows) : 1.5;
}

// The matrix itself, if it holds rows of T.
template <class T>
Matrix<T> in_place(MatrixView matrix, int64_t columns) {
  const bool fits = matrix.dtype == kDtypeOf<T> && runs_along_rows(matrix, columns);
  return {fits ? reinterpret_cast<T*>(matrix.data) : nullptr, matrix.row_stride};
}

// `to` must have room for the columns rounded up to whole vectors.
template <class T>
void read_block(MatrixView from, int64_t rows, int64_t columns, Matrix<T> to) {
  if (runs_down_columns(from, rows)) {
    const auto column = [=](int64_t j) { return from.transposed().row(j); };
    return pack_columns(column, columns, rows, Strips<T>::of(to));
  }
  with_elements(from.row(0), [=](const auto* data) {
    for (int64_t i = 0; i < rows; ++i) {
      if (from.row_stride > columns && i + kRowsAhead < rows) {
        prefetch_row(from.row(i + kRowsAhead), columns);
      }
      convert(data + i * from.row_stride, from.column_stride, to[i], 1, columns);
    }
  });
}

// The block as rows of T: where it lies, or else in `room`, which has spaced_stride() for each.
template <class T>
Matrix<T> as_rows(MatrixView from, int64_t rows, int64_t columns, T* room) {
  if (const Matrix<T> own = in_place<T>(from, columns); own.data) return own;
  if (runs_along_rows(from, columns) && from.row_stride == columns && columns <= 64) {
    read_row({from.data, from.dtype, 1}, rows * columns, room);  // short rows, back to back
    return {room, columns};
  }
  const Matrix<T> copy{room, spaced_stride<T>(columns)};
  read_block(from, rows, columns, copy);
  return copy;
}

// `from` must have room for the rows rounded up to whole vectors.
template <class T>
void write_block(Matrix<T> from, int64_t rows, int64_t columns, MatrixView to) {
  if (runs_down_columns(to, rows) && has_vectors<T>(to.transposed().row(0))) {
    return with_vectors<T>(to.row(0), [=](auto* data) {
      for_each_vector<T>(rows, [=](auto down) {
        for_each_column<T>(
            columns, [=](int i, auto at) { return at.load(from[down.offset + i]); },
            [=](int64_t j, Vec<T> values) { down.store(data + j * to.column_stride, values); });
      });
    });
  }
  if (runs_along_rows(to, columns) && to.row_stride == columns && from.stride == columns) {
    return write_row(from.data, rows * columns, {to.data, to.dtype, 1});
  }
  with_elements(to.row(0), [=](auto* data) {
    for (int64_t i = 0; i < rows; ++i) {
      convert(from[i], 1, data + i * to.row_stride, to.column_stride, columns);
    }
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
