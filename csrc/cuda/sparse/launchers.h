// Launches the products over selected keys, for the indexer and for attention alike.
#pragma once

#include "csrc/cuda/sparse/gathered.cuh"
#include "csrc/mask.h"

namespace fulmen::cuda {

// The most rows whose workspace fits the limit, at least one. `first` is left at 0.
QueryBlock largest_query_block(const Mask& mask, int64_t bytes_per_slot);

template <class Body>
void for_each_query_block(QueryBlock block, int64_t batch, Body body) {
  const int64_t total = batch * block.mask.queries, step = block.rows;
  for (block.first = 0; block.first < total; block.first += step) {
    block.rows = clamp(total - block.first, 0, step);
    body(block);
  }
}

template <class E>
struct Gathered {
  using T = Accumulator<E>;

  static void qk(const QueryBlock& block, const Sides& sides, T* products);
  static void pv(const QueryBlock& block, const Sides& sides, Weights<E> weights);
  // Adds to `sums`. With room for each slot's term it does so in a fixed order, else with atomics.
  static void scatter(const QueryBlock& block, const Sides& sides, Weights<E> weights, T* sums,
                      T* per_slot);

  static void clear(T* sums, int64_t size);
  // `to` is contiguous.
  static void round(const T* sums, int64_t size, const View& to);
};

}  // namespace fulmen::cuda
