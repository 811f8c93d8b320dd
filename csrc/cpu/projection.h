// Finishes an indexer's projection, a token at a time.
#pragma once

#include "csrc/cpu/simd/convert.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T>
class Projection {
 public:
  explicit Projection(const ProjectionParams& p)
      : p_(p), norm_{2, p.dim}, room_(1, std::max({p.hidden, p.dim, p.heads}) + 2 * p.pairs) {
    read_row(p.gain.row(), p.dim, norm_.data());
    read_row(p.shift.row(), p.dim, norm_.data() + p.dim);
  }

  void finish(int64_t b, int64_t t, int thread) const {
    T *cos = room_.of(thread), *sin = cos + p_.pairs, *row = sin + p_.pairs;
    read_row(p_.cos.row(b, t), p_.pairs, cos), read_row(p_.sin.row(b, t), p_.pairs, sin);
    T factor = 1;
    if (p_.x) {
      read_row(p_.x.row(b, t), p_.hidden, row);
      factor = 1 / std::max<T>(std::sqrt(mean_square(row, p_.hidden)), p_.kLeastNorm);
    }
    const auto change = [&](Row values, Row to, T by, bool is_key) {
      const int64_t count = by == 1 && !is_key && to.data == values.data ? 2 * p_.pairs : p_.dim;
      read_row(values, count, row);
      if (by != 1) for_each_vector<T>(count, [=](auto at) { at.store(row, at.load(row) * by); });
      if (is_key) layer_norm(row);
      rotate(row, cos, sin);
      write_row(row, count, to);
    };
    if (const Row to = p_.key_out(b, t); to.data) change(p_.k.row(b, t), to, factor, true);
    for (int64_t h = 0; h < p_.heads; ++h) {
      change(p_.q.row(b, t, h), p_.q_out.row(b, t, h), p_.q_is_of_x ? factor : 1, false);
    }
    T* w = reinterpret_cast<T*>(p_.w.row(b, t).data);
    for (int64_t h = 0; h < p_.heads; ++h) {
      const T bias = p_.bias ? read_value<T>(p_.bias.row(), h) : 0;
      w[h] = (w[h] * factor + bias) * static_cast<T>(p_.w_scale);
    }
  }

 private:
  static T mean_square(const T* x, int64_t size) {
    return sum_over<T>(size, [=](auto at) { return at.load(x) * at.load(x); }) / size;
  }

  void layer_norm(T* x) const {
    const T *gain = norm_.data(), *shift = gain + p_.dim;
    const T mean = sum_over<T>(p_.dim, [=](auto at) { return at.load(x); }) / p_.dim;
    for_each_vector<T>(p_.dim, [=](auto at) { at.store(x, at.load(x) - mean); });
    const T factor = 1 / std::sqrt(mean_square(x, p_.dim) + static_cast<T>(p_.eps));
    for_each_vector<T>(p_.dim, [=](auto at) {
      at.store(x, at.load(x) * factor * at.load(gain) + at.load(shift));
    });
  }

  void rotate(T* x, const T* cos, const T* sin) const {
    for (int64_t i = 0; i < p_.pairs && p_.interleaved; ++i) {
      const T a = x[2 * i], b = x[2 * i + 1];
      x[2 * i] = a * cos[i] - b * sin[i], x[2 * i + 1] = b * cos[i] + a * sin[i];
    }
    T* y = x + p_.pairs;
    for_each_vector<T>(p_.interleaved ? 0 : p_.pairs, [=](auto at) {
      const Vec<T> a = at.load(x), b = at.load(y), c = at.load(cos), s = at.load(sin);
      at.store(x, a * c - b * s), at.store(y, b * c + a * s);
    });
  }

  const ProjectionParams& p_;
  Buffer<T> norm_;  // the gains, and then the shifts
  Scratch<T> room_;
};

template <class T>
void finish_projection_in(const ProjectionParams& p) {
  const SerialIfSmall serial(p.batch * p.tokens * ((p.heads + 3.0) * p.dim + p.hidden) / 2);
  const Projection<T> projection(p);
  run_tasks_in_runs(p.batch * p.tokens, [&](int64_t row, int thread) {
    projection.finish(row / p.tokens, row % p.tokens, thread);
  });
}

inline void finish_projection(const ProjectionParams& p) {
  p.k.dtype == Dtype::kFloat64 ? finish_projection_in<double>(p) : finish_projection_in<float>(p);
}

}  // namespace fulmen::cpu::FULMEN_ISA
