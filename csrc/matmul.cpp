#include "csrc/matmul.h"

#include <algorithm>
#include <utility>

namespace fulmen {
namespace {

// Dimensions count from the right. A missing one has size 1, and size 1 has stride 0.
int64_t size_at(const Strided& t, int64_t d) { return d < t.rank ? t.sizes[t.rank - 1 - d] : 1; }

int64_t stride_at(const Strided& t, int64_t d) {
  return size_at(t, d) == 1 ? 0 : t.strides[t.rank - 1 - d];
}

MatrixView matrix_of(const Strided& t) {
  return {t.data, t.dtype, stride_at(t, 1), stride_at(t, 0)};
}

// Makes `outer` part of `inner` if together they step evenly through every tensor.
bool merge(const Loop& outer, Loop& inner) {
  const Offsets &o = outer.strides, &i = inner.strides;
  const int64_t n = inner.size;
  if (n == 1) {
    inner.strides = o;
  } else if (o.a != i.a * n || o.b != i.b * n || o.input != i.input * n || o.out != i.out * n) {
    return false;
  }
  inner.size *= outer.size;
  return true;
}

void add_outer_loop(Loops& loops, const Loop& loop) {
  if (loops.empty() || !merge(loop, loops.front())) loops.insert(loops.begin(), loop);
}

bool fold_into_rows(Product& p, const Loop& loop) {
  Loop rows{p.m, {p.a.row_stride, 0, p.input.row_stride, p.out.row_stride}};
  if (loop.strides.b != 0 || !merge(loop, rows)) return false;
  p.m = rows.size;
  p.a.row_stride = rows.strides.a;
  p.input.row_stride = rows.strides.input;
  p.out.row_stride = rows.strides.out;
  return true;
}

bool fold_into_depth(Product& p, const Loop& loop) {
  Loop depth{p.k, {p.a.column_stride, p.b.row_stride}};
  if (!merge(loop, depth)) return false;
  p.k = depth.size;
  p.a.column_stride = depth.strides.a;
  p.b.row_stride = depth.strides.b;
  return true;
}

void fold(Product& p, Loops& loops, bool (*fold_one)(Product&, const Loop&)) {
  for (auto loop = loops.end(); loop != loops.begin();) {
    if (fold_one(p, *--loop)) loop = loops.erase(loop);
  }
}

}  // namespace

int64_t Loops::count() const {
  int64_t total = 1;
  for (const Loop& loop : *this) total *= loop.size;
  return total;
}

Product Product::shifted(Offsets by) const {
  Product p = *this;
  p.a = a.shifted(by.a);
  p.b = b.shifted(by.b);
  p.input = input.shifted(by.input);
  p.out = out.shifted(by.out);
  return p;
}

Product Product::transposed() const {
  Product p{n,
            m,
            k,
            b.transposed(),
            a.transposed(),
            input.transposed(),
            out.transposed(),
            batch,
            summed,
            alpha,
            beta,
            rows_are_independent};
  for (Loop& loop : p.batch) std::swap(loop.strides.a, loop.strides.b);
  for (Loop& loop : p.summed) std::swap(loop.strides.a, loop.strides.b);
  return p;
}

Product plan_product(const Strided& a, const Strided& b, const std::optional<Strided>& input,
                     const Strided& out, double alpha, double beta) {
  const Strided nothing;
  const Strided& added = input && beta != 0 ? *input : nothing;
  Product p{size_at(a, 1), size_at(b, 0),    size_at(a, 0), matrix_of(a),
            matrix_of(b),  matrix_of(added), matrix_of(out)};
  p.alpha = alpha;
  p.beta = beta;

  for (int64_t d = 2; d < std::max({a.rank, b.rank, out.rank}); ++d) {
    const Offsets strides{stride_at(a, d), stride_at(b, d), stride_at(added, d), stride_at(out, d)};
    const int64_t size = size_at(a, d) != 1 ? size_at(a, d) : size_at(b, d);
    if (size_at(out, d) != 1) {
      add_outer_loop(p.batch, {size_at(out, d), strides});
    } else if (size != 1) {
      add_outer_loop(p.summed, {size, strides});
    }
  }

  fold(p, p.summed, fold_into_depth);
  fold(p, p.batch, fold_into_rows);
  if (!p.batch.empty()) {
    Product flipped = p.transposed();
    fold(flipped, flipped.batch, fold_into_rows);
    p = flipped.transposed();
  }
  return p;
}

std::optional<BlasLayout> blas_layout(MatrixView matrix, int64_t rows, int64_t columns) {
  for (const bool row_major : {true, false}) {
    const int64_t length = std::max<int64_t>(columns, 1);
    const int64_t leading = rows > 1 ? matrix.row_stride : length;
    if ((columns <= 1 || matrix.column_stride == 1) && leading >= length) {
      return BlasLayout{row_major, leading};
    }
    matrix = matrix.transposed();
    std::swap(rows, columns);
  }
  return std::nullopt;
}

}  // namespace fulmen
