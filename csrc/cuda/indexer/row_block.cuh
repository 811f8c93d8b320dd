// A block of query rows and its workspace: what the stages hand to each other.
//
// The host never sees the key ranges, so each row has room for every key (when causal, every key of
// the last row). A *band* of kBand rows records the keys that any of them sees, and each stage
// skips the tiles outside that span.
//
// If the longest range is known, a row's columns are a *ring* with room for that many. Keys far
// apart then share a column, so a row stores and loads only the tiles that its range touches.
#pragma once

#include "csrc/cuda/fragments.cuh"
#include "csrc/cuda/indexer/normaliser.cuh"
#include "csrc/cuda/indexer/score_function.cuh"
#include "csrc/cuda/indexer/stages.h"

namespace fulmen::cuda {

constexpr int kBand = 128;      // also what a band's span of keys is rounded to
constexpr int kDimAlign = 64;   // what the head size is padded to
constexpr int kSignAlign = 32;  // what the rows of sign words are padded to

// The keys that a row's ring holds, counted in kBand.
struct alignas(8) Ring {
  int begin, end;

  FULMEN_DEVICE bool holds(int64_t key) const {
    const int tile = static_cast<uint64_t>(key) / kBand;
    return tile >= begin && tile < end;
  }
};

// Whole batch entries, or some queries of one. `entry` and `query` count from its own start.
// T is the type of all sums; the operands of the gradient stages have q's own type.
template <class T>
struct RowBlock {
  int64_t first_batch, first_query;
  int entries, queries, bands;  // bands of one entry
  int64_t keys, dim;            // padded; `keys` is a row's columns
  int64_t column_mask;          // keys - 1 in a ring, or else all ones

  Span* spans;                 // [entry][band]
  Ring* rings;                 // [entry][query]
  T* weights;                  // [entry][head][query]: w
  Normaliser<T>* normalisers;  // [entry][teacher head][query]
  T *teacher, *scores;         // [entry][query][key]

  double *levels, *shared_levels;   // [entry][query]: the teacher's, on this rank and on all
  Span* redo_spans;                 // as `spans`, but empty for the bands that are in range
  Normaliser<T>* redo_normalisers;  // each head's own, in those bands

  uint32_t* signs;     // [entry][key / 32][head][query]: bit key % 32 is f′(q·k)
  void* d_scores;      // [entry][query][key]: dI / 2^row_exponent, 0 where unseen
  void* weighted;      // [entry][head][query][d]: w · q · 2^(row_exponent - block_exponent)
  int* row_exponents;  // [entry][query]. Both exponents keep fp16 in range, and are otherwise 0.
  int* block_exponent;
  T* dw_parts;        // [entry][query][head][slice of d]
  void* finite_keys;  // [B][Sk][d], of the whole call: k with 0 for NaN and inf
  T* dk_parts;        // [part][B][Sk][d], of the whole call
  int parts;
  int tokens_per_key = 1;
  int first_turn = 0;  // a band's span may be longer than the ring, and then goes round it in turns

  // The block as the teacher sees it, with a column for each token of a pool.
  RowBlock of_tokens(int pool_size) const {
    RowBlock tokens = *this;
    tokens.tokens_per_key = pool_size;
    tokens.keys *= pool_size;
    if (column_mask >= 0) tokens.column_mask = tokens.keys - 1;
    return tokens;
  }
  FULMEN_DEVICE Span scaled(Span x) const {
    return {x.begin * tokens_per_key, x.end * tokens_per_key};
  }

  FULMEN_HOST_DEVICE int64_t rows() const { return int64_t{entries} * queries; }
  FULMEN_HOST_DEVICE int64_t row(int entry, int query) const {
    return int64_t{entry} * queries + query;
  }
  FULMEN_HOST_DEVICE int64_t head_row(int entry, int64_t heads, int64_t head, int query) const {
    return (entry * heads + head) * queries + query;
  }
  FULMEN_HOST_DEVICE int64_t sign_queries() const { return round_up(queries, kSignAlign); }

  FULMEN_DEVICE Span span(int entry, int query) const {
    return scaled(spans[int64_t{entry} * bands + query / kBand]);
  }
  FULMEN_DEVICE bool is_ring() const { return column_mask >= 0; }
  FULMEN_DEVICE int64_t column(int64_t key) const { return key & column_mask; }
  // Of the keys within the band's span. A query past the last holds none.
  FULMEN_DEVICE Ring held(int entry, int query) const {
    if (query >= queries) return {0, 0};
    if (!is_ring()) return {0, INT32_MAX};
    const Ring ring = rings[row(entry, query)];
    return {ring.begin * tokens_per_key, ring.end * tokens_per_key};
  }
  FULMEN_DEVICE Columns<T> columns_of(T* table, int64_t row) const {
    return {table + row * keys, column_mask};
  }
  FULMEN_DEVICE uint32_t* sign_words(int entry, int64_t key, int64_t heads, int64_t head) const {
    return signs + ((entry * (keys / 32) + column(key) / 32) * heads + head) * sign_queries();
  }
  FULMEN_DEVICE Span visible(const IndexerParams& p, int entry, int query) const {
    return scaled(p.visible(first_batch + entry, first_query + query));
  }
};

template <class E>
using RowBlockOf = RowBlock<Accumulator<E>>;

}  // namespace fulmen::cuda
