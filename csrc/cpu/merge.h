// merge_attention, a run of rows at a time, so that their shares are computed in vectors.
#pragma once

#include "csrc/cpu/simd/convert.h"
#include "csrc/cpu/simd/math.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class T, class E>
class Merge {
 public:
  static constexpr int64_t kRows = 64;

  // `room` holds three rows.
  Merge(const MergeParams& p, Span rows, T* room) : p_(p), count_(rows.size()), room_(room) {
    Place at{rows.begin / p.heads / p.queries, rows.begin / p.heads % p.queries,
             rows.begin % p.heads};
    for (int64_t i = 0; i < count_; ++i) {
      places_[i] = at;
      lse_a_[i] = read_value<T>(p.a.lse.row(at.b, at.h), at.t);
      lse_b_[i] = read_value<T>(p.b.lse.row(at.b, at.h), at.t);
      if (++at.h == p.heads) at.h = 0, ++at.t;
      if (at.t == p.queries) at.t = 0, ++at.b;
    }
    for_each_vector<T>(count_, [&](auto at) {
      const auto or_empty = [&](Vec<T> x) { return x == kInfinity<T> ? -x : x; };
      const Vec<T> a = or_empty(at.load(lse_a_)), b = or_empty(at.load(lse_b_));
      const Vec<T> highest = max(a, b), level = finite_or_zero(highest);
      const Vec<T> mass_a = exp(a - level), mass_b = exp(b - level), mass = mass_a + mass_b;
      const Vec<T> total = mass == 0 ? splat(T{1}) : mass;
      at.store(share_a_, mass_a / total), at.store(share_b_, mass_b / total);
      at.store(lse_, highest + log(total));
    });
  }

  void forward() const {
    for (int64_t i = 0; i < count_; ++i) {
      const E *a = branch(p_.a, lse_a_[i], i, 0), *b = branch(p_.b, lse_b_[i], i, 1);
      const T share_a = share_a_[i], share_b = share_b_[i];
      E* out = result(p_.out, i);
      for_each_vector<T>(
          p_.dim, [=](auto at) { at.store(out, at.load(a) * share_a + at.load(b) * share_b); });
      write_value(lse_[i], per_row(p_.lse, i), 0);
    }
  }

  void backward() const {
    for (int64_t i = 0; i < count_; ++i) {
      const E *a = branch(p_.a, lse_a_[i], i, 0), *b = branch(p_.b, lse_b_[i], i, 1);
      const E* grad = contiguous(p_.grad_out, i, 2);
      E *d_a = result(p_.a.d_out, i), *d_b = result(p_.b.d_out, i);
      const T share_a = share_a_[i], share_b = share_b_[i];
      const bool has_a = !std::isinf(lse_a_[i]), has_b = !std::isinf(lse_b_[i]);
      const T difference = sum_over<T>(p_.dim, [=](auto at) {
        const Vec<T> own = at.load(grad);
        at.store(d_a, has_a ? own * share_a : Vec<T>{}),
            at.store(d_b, has_b ? own * share_b : Vec<T>{});
        return own * (at.load(a) - at.load(b));
      });
      const T d_lse = p_.grad_lse ? read_value<T>(per_row(p_.grad_lse, i), 0) : 0;
      write_value(has_a ? share_a * (d_lse + share_b * difference) : 0, per_row(p_.a.d_lse, i), 0);
      write_value(has_b ? share_b * (d_lse - share_a * difference) : 0, per_row(p_.b.d_lse, i), 0);
    }
  }

 private:
  struct Place {
    int64_t b, t, h;
  };

  Row per_row(const View& x, int64_t i) const {
    return x.row(places_[i].b, places_[i].h).from(places_[i].t);
  }

  E* result(const View& x, int64_t i) const {
    const auto [b, t, h] = places_[i];
    return reinterpret_cast<E*>(x.data) + b * x.leading[0] + t * x.leading[1] + h * x.leading[2];
  }

  E* room(int number) const { return reinterpret_cast<E*>(room_ + number * p_.dim); }

  const E* contiguous(const View& x, int64_t i, int number) const {
    if (x.stride == 1) return result(x, i);
    convert(result(x, i), x.stride, room(number), 1, p_.dim);
    return room(number);
  }

  const E* branch(const MergeParams::Branch& own, T lse, int64_t i, int number) const {
    if (!std::isinf(lse)) return contiguous(own.out, i, number);
    fill(room_ + number * p_.dim, p_.dim, T{});
    return room(number);
  }

  const MergeParams& p_;
  int64_t count_;
  T* room_;
  Place places_[kRows];
  T lse_a_[kRows], lse_b_[kRows], share_a_[kRows], share_b_[kRows], lse_[kRows];
};

inline void merge(const MergeParams& p) {
  const int64_t rows = p.batch * p.queries * p.heads;
  const SerialIfSmall serial(rows * (p.dim / 2.0 + 50));
  with_elements(p.a.out.row(), [&]<class E>(E*) {
    using T = std::conditional_t<sizeof(E) == 8, double, float>;
    constexpr int64_t kRows = Merge<T, E>::kRows;
    const Scratch<T> room(3, p.dim);
    run_tasks_in_runs(ceil_div(rows, kRows), [&](int64_t task, int thread) {
      const Merge<T, E> run(p, {task * kRows, std::min(rows, (task + 1) * kRows)}, room.of(thread));
      p.grad_out ? run.backward() : run.forward();
    });
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
