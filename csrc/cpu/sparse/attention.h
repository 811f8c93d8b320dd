// Attention over selected keys, a tile of queries and one key head at a time. It also serves a few
// queries over ranges. A row's logits are all at hand, so both passes take an exact softmax.
#pragma once

#include "csrc/cpu/simd/math.h"
#include "csrc/cpu/sparse/products.h"
#include "csrc/cpu/sparse/scatter.h"

namespace fulmen::cpu::FULMEN_ISA {

template <class Word>
class SparseAttention {
  using T = Accumulator<Word>;

 public:
  explicit SparseAttention(const AttentionParams& p)
      : p_(p),
        group_(p.group()),
        terms_(p.grad_out ? 2 : 1),
        columns_(longest_list(p)),
        dim_(std::max(p.dim, p.value_dim)),
        tile_(tile_shape()),
        share_(share_of_heads()),
        entries_(std::max(tile_.queries, share_.key_heads)),
        schedule_(p.batch * p.kv_heads / share_.key_heads * share_.parts, p.queries, tile_.queries,
                  p.grad_out ? query_bytes() : 0),
        selections_(schedule_.places, tile_, columns_, false),
        weights_(schedule_.places, entries_, terms_ * group_, columns_),
        products_(tile_, entries_, group_, dim_),
        scatter_(p.grad_out ? schedule_.places : 0, tile_.queries, terms_, group_, dim_),
        dk_(p.dk, p.batch, p.keys, p.kv_heads, p.dim, schedule_.slots, 1.0 * p.queries * columns_),
        dv_(p.dv, p.batch, p.keys, p.kv_heads, p.value_dim, schedule_.slots,
            1.0 * p.queries * columns_) {}

  void run() const {
    const int64_t width = round_up(p_.dim, kLanes<T>),
                  of_values = round_up(p_.value_dim, kLanes<T>);
    schedule_.run(
        [&](auto... tile) { run_tile(tile...); },
        [&](int64_t slot, int64_t place, Owner owner) {
          if (p_.dv) {
            scatter_.add(place, owner, {{0, 1}, {0, width}, dk_.of(slot)});
            scatter_.add(place, owner, {{1, 2}, {0, of_values}, dv_.of(slot)});
          } else {  // the values are the keys' first channels, so one product serves both
            scatter_.add(place, owner, {{0, 2}, {0, of_values}, dk_.of(slot)});
            scatter_.add(place, owner, {{0, 1}, {of_values, width}, dk_.of(slot)});
          }
        },
        [&](int64_t slot, int64_t stream) { dk_.write(slot, stream), dv_.write(slot, stream); });
  }

 private:
  struct Softmax {
    T lse, sink_share;
  };

  // A task takes some key heads, or one of the `parts` of one's query heads.
  struct HeadShare {
    int64_t key_heads = 1, parts = 1;
  };

  // The backward pass needs the visits for its sums over queries.
  TileShape tile_shape() const {
    constexpr int64_t kNearBytes = 2 << 20;
    TileShape shape;
    bool is_near = true;
    with_word<T>(p_.q.dtype, [&]<class RowWord>(RowWord) {
      constexpr int64_t kBytes = sizeof(Element<RowWord>);
      shape = TileShape(p_, p_.batch * p_.kv_heads, group_, dim_ * kBytes, query_bytes());
      for (const auto& [x, dim] : {std::pair{&p_.k, p_.dim}, {&p_.v, p_.value_dim}}) {
        const int64_t step = x->leading[1];
        is_near &= is_words<RowWord>(x->row(), dim) && step % kPerWord<RowWord> == 0 &&
                   step * kBytes <= kNearBytes / std::max<int64_t>(p_.keys, 1);
      }
    });
    const bool may = shape.queries > 1 && !p_.grad_out && !p_.page_table;
    return may && is_near ? shape.in_place() : shape;
  }

  // A query that gathers takes as many as leave each thread a task.
  HeadShare share_of_heads() const {
    const int64_t queries = std::max<int64_t>(p_.batch * p_.queries, 1);
    if (p_.grad_out || tile_.queries > 1 || p_.kv_heads == 0) return {};
    const int64_t tasks = ceil_div(thread_count(), queries);
    if (group_ > kFewHeads) return {1, clamp(tasks / p_.kv_heads, 1, group_ / kFewHeads)};
    int64_t key_heads = clamp(p_.kv_heads / tasks, 1, 16);
    while (p_.kv_heads % key_heads != 0) --key_heads;
    return {key_heads, 1};
  }

  double query_bytes() const {
    return 4.0 * columns_ + terms_ * Scatter<Word>::query_bytes(group_, dim_, columns_);
  }

  void run_tile(int64_t stream, Span queries, int64_t place, int thread) const {
    const auto [key_heads, parts] = share_;
    const int64_t part = stream % parts, b = stream / parts * key_heads / p_.kv_heads;
    const int64_t kv_head = stream / parts * key_heads % p_.kv_heads, first = kv_head * group_;
    const Span heads{first + group_ * part / parts, first + group_ * (part + 1) / parts};
    QueryTile tile = selections_.find(p_, b, queries, place);
    if (key_heads > 1) tile.across_heads = true, tile.count = key_heads;
    const auto own = [&](const View& x, int64_t dim) {
      return Heads{x, b, queries.begin, heads, dim, tile.across_heads};
    };
    const Heads q = own(p_.q, p_.dim);
    const KeyHead k{p_.k, kv_head, p_.dim}, v{p_.v, kv_head, p_.value_dim};
    // The backward pass has the logits' gradient first, as the keys' term is the first.
    const SlotValues<T> d_weights = weights_.of(place),
                        weights = d_weights.from_row((terms_ - 1) * group_);
    const auto for_each_row = [&](auto body) {
      for (int64_t i = 0; i < tile.count; ++i) {
        for (int64_t h = 0; h < heads.size(); ++h) body(i, h, tile.list(i).size);
      }
    };

    products_.qk(tile, q, k, weights, thread);
    if (!p_.grad_out) {
      for_each_row([&](int64_t i, int64_t h, int64_t size) {
        const T lse = softmax(weights.of(i)[h], size, q.head(i, h)).lse;
        write_value(lse, p_.lse.row(b, q.head(i, h)), q.query(i));
      });
      return products_.pv(tile, weights, v, own(p_.out, p_.value_dim), thread);
    }

    products_.qk(tile, own(p_.grad_out, p_.value_dim), v, d_weights, thread);
    for_each_row([&](int64_t i, int64_t h, int64_t size) {
      softmax_backward(weights.of(i)[h], d_weights.of(i)[h], size, b, q.head(i, h), q.query(i));
    });
    products_.pv(tile, d_weights, k, own(p_.dq, p_.dim), thread);
    scatter_.prepare(place, 0, tile, d_weights, q);
    scatter_.prepare(place, 1, tile, d_weights, own(p_.grad_out, p_.value_dim));
  }

  // Turns products into probabilities, in place.
  Softmax softmax(T* row, int64_t size, int64_t head) const {
    const T scale = static_cast<T>(p_.scale);
    const T sink = p_.sink ? read_value<T>(p_.sink.row(), head) : -kInfinity<T>;
    const T highest = std::max(sink, max_over<T>(size, [=](auto at) {
                                 const Vec<T> logit = at.load(row) * scale;
                                 at.store(row, logit);
                                 return logit;
                               }));
    const T row_max = std::isinf(highest) ? 0 : highest,
            sink_weight = p_.sink ? std::exp(sink - row_max) : 0;
    const T total = sink_weight + sum_over<T>(size, [=](auto at) {
                      const Vec<T> weight = exp(at.load(row) - row_max);
                      at.store(row, weight);
                      return weight;
                    });
    const T share = total == 0 && size == 0 ? 0 : 1 / total;
    for_each_vector<T>(size, [=](auto at) { at.store(row, at.load(row) * share); });
    return {row_max + std::log(total), sink_weight * share};
  }

  // Also turns the probabilities' gradient into that of the products, in place.
  void softmax_backward(T* row, T* d_row, int64_t size, int64_t b, int64_t head, int64_t t) const {
    const T sink_share = softmax(row, size, head).sink_share, scale = static_cast<T>(p_.scale);
    const T mean = sum_over<T>(size, [=](auto at) { return at.load(row) * at.load(d_row); });
    const T d_lse = p_.grad_lse ? read_value<T>(p_.grad_lse.row(b, head), t) : 0;
    for_each_vector<T>(size, [=](auto at) {
      at.store(d_row, at.load(row) * ((at.load(d_row) - mean) + d_lse) * scale);
    });
    const T d_sink = sink_share == 0 ? 0 : sink_share * (d_lse - mean);
    if (p_.sink) write_value(d_sink, p_.dsink.row(b, head), t);
  }

  const AttentionParams& p_;
  int64_t group_, terms_, columns_, dim_;
  TileShape tile_;
  HeadShare share_;
  int64_t entries_;  // of a tile
  QuerySchedule schedule_;
  QueryTiles selections_;
  PerSlot<T> weights_;
  SelectedProducts<Word> products_;
  Scatter<Word> scatter_;
  KeySums<T> dk_, dv_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
