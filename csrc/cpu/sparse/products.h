// The two products between a tile's heads and the keys that each of its queries selected.
#pragma once

#include "csrc/cpu/sparse/query_tile.h"

namespace fulmen::cpu::FULMEN_ISA {

// Calls body(Word{}) with the word for so many heads on a key head. Few heads take single values,
// since pairing a query's keys for the dot-product instruction would cost more than it saves.
template <class T, class Body>
void with_listed_word(Dtype dtype, int64_t heads, Body body) {
  heads <= kFewHeads ? body(T{}) : with_word<T>(dtype, body);
}

template <class Word>
class SelectedProducts {
  using T = Accumulator<Word>;
  static constexpr int64_t kKeys = 64;  // in one product

 public:
  // For at most so many entries and heads in each, of at most that size.
  SelectedProducts(TileShape shape, int64_t entries, int64_t heads, int64_t dim)
      : has_few_heads_(heads <= kFewHeads),
        width_(round_up(dim, kLanes<T>)),
        per_head_(entries * heads, width_),
        keys_(std::max(kKeys, int64_t{1} << shape.chunk_bits), spaced(width_)),
        paired_weights_(kPerWord<Word> == 2 ? heads : 0, kKeys) {}

  // out[query][head][i] = heads[query][head] · table[the query's i-th key]
  void qk(const QueryTile& tile, Heads heads, KeyHead table, SlotValues<T> out, int thread) const {
    with_row_word(tile, table, heads.x.dtype,
                  [&]<class RowWord>(RowWord) { qk_in<RowWord>(tile, heads, table, out, thread); });
  }

  // out[query][head] = Σ_i weights[query][head][i] · table[the query's i-th key]
  void pv(const QueryTile& tile, SlotValues<T> weights, KeyHead table, Heads out,
          int thread) const {
    const int64_t count = out.heads.size(), width = round_up(table.dim, kLanes<T>);
    const SlotValues<T> sums{{per_head_.of(thread), width}, count};
    const auto clear = [&](int64_t i) { fill(sums.of(i).data, count * width, T{}); };
    const auto write = [&](int64_t i) {
      for (int64_t h = 0; h < count; ++h) write_row(sums.of(i)[h], out.dim, out.row(i, h));
    };
    const auto prefetch_visit = [=](const Visit& next) {
      prefetch(sums.of(next.query).data, count * width);
      prefetch_part(weights.of(next.query), count, next);
    };
    const auto add = [&](int64_t i, Span part, auto key) {
      if (part.begin == 0) clear(i);
      const Matrix<Word> own =
          as_words(weights.of(i).at(0, part.begin), count, part.size(), thread);
      add_weighted_rows<Word>(
          count, words_for<Word>(part.size()), [own](int64_t h) { return own[h]; }, 1,
          as_elements(key), {0, table.dim}, [totals = sums.of(i)](int64_t h) { return totals[h]; });
      if (part.end == tile.list(i).size) write(i);
    };
    with_row_word(tile, table, table.x.dtype, [&]<class RowWord>(RowWord) {
      walk<kPerWord<Word> == 2, RowWord>(tile, table, thread, prefetch_visit, add);
    });
    for (int64_t i = 0; i < tile.count; ++i) {
      if (tile.list(i).size == 0) clear(i), write(i);
    }
  }

 private:
  // Rows at a multiple of 512 bytes from each other would share a few of the cache's sets.
  static int64_t spaced(int64_t words) { return words + 64 / sizeof(Word); }

  // Calls body with the word that holds a row of the table. The L2 cache's rate bounds a tile that
  // shares its rows, so with the dot-product instruction those stay in bf16.
  template <class Body>
  static void with_row_word(const QueryTile& tile, KeyHead table, Dtype other, Body body) {
    if constexpr (std::is_same_v<Word, float>) {
      const bool is_shared = tile.visits || tile.reads_in_place;
      with_word<T>(is_shared && table.x.dtype == other ? other : Dtype::kAbsent, body);
    } else {
      body(Word{});
    }
  }

  // A weighted sum runs across the rows, and so widens them as it goes.
  static auto as_elements(auto rows) { return rows; }
  static NumberedRows<BFloat16> as_elements(NumberedRows<Bf16Pair> rows) {
    const auto [words, stride] = rows.matrix;
    return {{reinterpret_cast<BFloat16*>(words), 2 * stride}, rows.numbers, rows.bits};
  }

  template <class RowWord>
  void qk_in(const QueryTile& tile, Heads heads, KeyHead table, SlotValues<T> out,
             int thread) const {
    const int64_t count = heads.heads.size(), words = padded_words<RowWord>(table.dim);
    const SlotValues<RowWord> left{{reinterpret_cast<RowWord*>(per_head_.of(thread)), words},
                                   count};
    const auto read_heads = [&](int64_t i) {
      for (int64_t h = 0; h < count; ++h) {
        if (i + 2 < tile.count) prefetch_row(heads.row(i + 2, h), heads.dim);
        read_padded(heads.row(i, h), heads.dim, left.of(i)[h]);
      }
    };
    walk<false, RowWord>(
        tile, table, thread,
        [=](const Visit& next) {
          prefetch(left.of(next.query).data, count * words);
          prefetch_part(out.of(next.query), count, next);
        },
        [=](int64_t i, Span part, auto key) {
          if (part.begin == 0) read_heads(i);  // so that products hide the wait for the next ones
          dot_rows<RowWord>(count, part.size(), words_for<RowWord>(table.dim), left.of(i), key,
                            out.of(i).at(0, part.begin));
        });
  }

  Matrix<Word> as_words(Matrix<T> weights, int64_t heads, int64_t count, int thread) const {
    if constexpr (kPerWord<Word> == 1) {
      return weights;
    } else {
      const Matrix<Word> paired{paired_weights_.of(thread), kKeys};
      for (int64_t h = 0; h < heads; ++h) {
        read_words({reinterpret_cast<char*>(weights[h]), Dtype::kFloat32, 1}, count, paired[h]);
      }
      return paired;
    }
  }

  // Calls body(query, a part of its list, a function to the part's j-th row), in each list's order.
  // A row is a key, or if `Paired` two neighbours in the list.
  template <bool Paired, class RowWord, class Prefetch, class Body>
  void walk(const QueryTile& tile, KeyHead table, int thread, Prefetch prefetch_visit,
            Body body) const {
    if constexpr (kPerWord<Word> == 1) {
      if (tile.visits) return sweep<RowWord>(tile, table, thread, prefetch_visit, body);
      if (tile.reads_in_place) return read_in_place<RowWord>(tile, table, body);
    }
    if constexpr (std::is_same_v<RowWord, Word>) {
      const int64_t together = tile.across_heads ? tile.count : 1;
      for (int64_t i = 0; i < tile.count; i += together) {
        if (i % 8 == 7) check_interrupt();
        gather<Paired>(tile.list(i), table, together, thread,
                       [&](int64_t head, Span part, auto row) { body(i + head, part, row); });
      }
    }
  }

  template <class RowWord, class Prefetch, class Body>
  void sweep(const QueryTile& tile, KeyHead table, int thread, Prefetch prefetch_visit,
             Body body) const {
    const KeyPlaces places = tile.chosen->places;
    const auto source = [&](int64_t key) { return places.row(table.x, key, table.head); };
    const Matrix<RowWord> chunk{reinterpret_cast<RowWord*>(keys_.of(thread)),
                                padded_words<RowWord>(table.dim)};
    const int32_t place_bits = (1 << tile.chunk_bits) - 1;  // also keeps a part's padding inside
    for (const Visit* visit = tile.visits; visit < tile.visits_end;) {
      check_interrupt();
      const int64_t number = visit->chunk;
      const Span keys = tile.keys_of(number);
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        prefetch_row(source(std::min(key + kRowsAhead, keys.end - 1)), table.dim);
        read_padded(source(key), table.dim, chunk[key & place_bits]);
      }
      // The next chunk comes from memory meanwhile, a key for each visit.
      Span upcoming = tile.keys_of(number + 1);
      for (; visit < tile.visits_end && visit->chunk == number; ++visit) {
        if (visit + kVisitsAhead < tile.visits_end) {
          const Visit& next = visit[kVisitsAhead];
          prefetch_part(Matrix<int32_t>{tile.chosen[next.query].keys, 0}, 1, next);
          prefetch_visit(next);
        }
        if (!upcoming.empty()) prefetch_row(source(upcoming.begin++), table.dim);
        in_parts(tile, visit->query, visit->part(), chunk, place_bits, body);
      }
    }
  }

  template <class RowWord, class Body>
  void read_in_place(const QueryTile& tile, KeyHead table, Body body) const {
    for (int64_t i = 0; i < tile.count; ++i) {
      if (i % 8 == 7) check_interrupt();
      const Row first = tile.chosen[i].places.row(table.x, 0, table.head);
      const Matrix<RowWord> keys{reinterpret_cast<RowWord*>(first.data),
                                 table.x.leading[1] / kPerWord<RowWord>};
      in_parts(tile, i, {0, tile.chosen[i].size}, keys, INT32_MAX, body);
    }
  }

  // Parts keep long sums blocked.
  template <class RowWord, class Body>
  FULMEN_INLINE static void in_parts(const QueryTile& tile, int64_t query, Span listed,
                                     Matrix<RowWord> keys, int32_t place_bits, Body body) {
    for (int64_t first = listed.begin; first < listed.end; first += 2 * kKeys) {
      body(query, listed.overlap({first, first + 2 * kKeys}),
           NumberedRows<RowWord>{keys, tile.chosen[query].keys + first, place_bits});
    }
  }

  // Neighbouring key heads go through the list together, as they are neighbours in memory too.
  template <bool Paired, class Body>
  void gather(const Selection& chosen, KeyHead table, int64_t key_heads, int thread,
              Body body) const {
    const View& x = table.x;
    // Few heads use a key so seldom that they widen it each time.
    const bool in_place =
        !Paired && (has_few_heads_ ? has_vectors<T>(x.row()) : is_words<Word>(x.row(), table.dim));
    // Rows that lie pages apart share the L1 cache's sets, so only a few fit.
    const int64_t bytes = size_of(x.dtype), few = x.leading[1] * bytes >= 2048 ? 8 : kKeys / 2;
    const int64_t step = has_few_heads_ ? few : kKeys * (Paired ? 2 : 1);
    const int64_t ahead = Paired || (in_place && !has_few_heads_) ? 0 : step;  // for prefetching
    char* rows[2 * kKeys];
    const auto locate = [&](int64_t first, int64_t count, char** to) {
      const int64_t listed = clamp(chosen.size - first, 0, count);
      const int32_t* keys = chosen.keys + first;
      if (chosen.places.is_paged()) {
        for (int64_t j = 0; j < listed; ++j) to[j] = chosen.places.row(x, keys[j], table.head).data;
      } else {
        char* origin = x.row(chosen.places.sequence, 0, table.head).data;
        for (int64_t j = 0, stride = x.leading[1] * bytes; j < listed; ++j)
          to[j] = origin + keys[j] * stride;
      }
      std::fill(to + listed, to + count, x.data);
    };
    const Matrix<Word> staged{keys_.of(thread), spaced(round_up(table.dim, kLanes<T>))};
    const char* staged_rows[kKeys];
    for (int64_t j = 0; j < kKeys && !in_place; ++j)
      staged_rows[j] = reinterpret_cast<const char*>(staged[j]);
    locate(0, ahead, rows + step);
    for (int64_t first = 0, steps = 1; first < chosen.size; first += step, ++steps) {
      if (steps % 64 == 0) check_interrupt();
      std::copy_n(rows + step, ahead, rows);
      locate(first + ahead, step, rows + ahead);
      const Span part{first, std::min(chosen.size, first + step)};
      for (int64_t head = 0; head < key_heads; ++head) {
        const int64_t offset = head * x.leading[2] * bytes;
        if (in_place && has_few_heads_) {
          if constexpr (kPerWord<Word> == 1) {
            with_vectors<Word>(x.row(), [&]<class E>(E*) {
              body(head, part, StreamedRows<E>{{rows, offset}, ahead});
            });
          }
          continue;
        }
        if (in_place) {
          body(head, part, PointedRows<Word>{rows, offset});
          continue;
        }
        const auto source = [&](int64_t j) { return Row{rows[j] + offset, x.dtype, x.stride}; };
        for (int64_t j = 0; j < (Paired ? words_for<Word>(part.size()) : part.size()); ++j) {
          if (Paired) {
            read_across(source, 2 * j, part.size(), table.dim, staged[j]);
          } else {
            prefetch_row(source(j + ahead), table.dim);
            read_padded(source(j), table.dim, staged[j]);
          }
        }
        body(head, part, PointedRows<Word>{staged_rows});
      }
    }
  }

  bool has_few_heads_;
  int64_t width_;
  Scratch<T> per_head_;  // q as words, or the sums
  Scratch<Word> keys_, paired_weights_;
};

}  // namespace fulmen::cpu::FULMEN_ISA
