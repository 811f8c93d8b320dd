#include "csrc/cuda/sparse/launchers.h"
#include "csrc/cuda/workspace.h"

namespace fulmen::cuda {
namespace {

constexpr int kOwnerBytes = kReduceBytes + 2 * kThreads * sizeof(int64_t);

// Each block owns some keys. It goes through all the slots in order, and adds the terms of its own;
// a thread always has the same columns, so no two ever meet.
template <class T>
FULMEN_KERNEL(kThreads)
add_in_order(const QueryBlock block, int64_t width, const T* per_slot, T* sums) {
  auto* hits = reinterpret_cast<int64_t (*)[2]>(shared_memory() + kReduceBytes);
  const int64_t total = block.rows * block.slots;
  int64_t row = thread_index() / block.slots, slot = thread_index() % block.slots;
  const int64_t row_step = kThreads / block.slots, slot_step = kThreads % block.slots;
  int64_t listed_row = -1, first_key = 0;
  KeyList listed{};
  for (int64_t first = 0; first < total; first += kThreads) {
    if (row < block.rows && row != listed_row) {
      listed = block.list(listed_row = row);
      first_key = block.batch(row) * block.mask.keys;
    }
    const int64_t key = row < block.rows ? block.key(listed, slot) : -1;
    const bool mine = key >= 0 && (key & (block_count() - 1)) == block_index();
    const Scan scan = scan_block(mine);
    if (mine) hits[scan.before][0] = first + thread_index(), hits[scan.before][1] = first_key + key;
    sync_block();
    for (int hit = 0; hit < scan.total; ++hit) {
      const T* from = per_slot + hits[hit][0] * width;
      T* to = sums + hits[hit][1] * width;
      for_each_in_block({0, width}, [&](int64_t d) { to[d] += from[d]; });
    }
    row += row_step, slot += slot_step;
    if (slot >= block.slots) slot -= block.slots, ++row;
  }
}

template <class T>
FULMEN_KERNEL(kThreads)
clear_sums(T* sums, int64_t size) {
  for_each_in_grid(size, [&](int64_t i) { sums[i] = 0; });
}

template <class T>
FULMEN_KERNEL(kThreads)
round_sums(const T* sums, int64_t size, const Row to) {
  for_each_in_grid(size, [&](int64_t i) { write(to, i, sums[i]); });
}

}  // namespace

QueryBlock largest_query_block(const Mask& mask, int64_t bytes_per_slot) {
  const int64_t padded = round_up(mask.slots, kSlotAlign);
  // Counting a row as one tile of slots at least also bounds the grids.
  const int64_t fit =
      workspace_limit() / (clamp(padded, kSlotAlign, INT64_MAX) * (bytes_per_slot + 1));
  const int rows = clamp(clamp(fit, 0, mask.batch * mask.queries), 1, 1 << 16);
  return {0, rows, mask.slots, padded, mask};
}

template <class E>
void Gathered<E>::qk(const QueryBlock& block, const Sides& sides, T* products) {
  launch(gathered_qk<E>, GatherTile<E>::blocks(block, sides, sides.group(), block.slots), kThreads,
         GatherTile<E>::kSharedBytes, block, sides, products);
}

template <class E>
void Gathered<E>::pv(const QueryBlock& block, const Sides& sides, Weights<E> weights) {
  launch(gathered_pv<E>, GatherTile<E>::blocks(block, sides, sides.group(), sides.dim), kThreads,
         GatherTile<E>::kSharedBytes, block, sides, weights);
}

template <class E>
void Gathered<E>::scatter(const QueryBlock& block, const Sides& sides, Weights<E> weights, T* sums,
                          T* per_slot) {
  const int64_t blocks = GatherTile<E>::blocks(block, sides, block.slots, sides.dim);
  launch(gathered_scatter<E>, blocks, kThreads, GatherTile<E>::kSharedBytes, block, sides, weights,
         sums, per_slot);
  if (per_slot == nullptr || blocks == 0) return;
  // A power of two. Every owner reads every index, so few terms get few owners.
  int owners = 1;
  while (owners < 512 && owners < block.mask.keys && owners * 1024 < blocks * sides.dim / 8)
    owners *= 2;
  launch(add_in_order<T>, owners, kThreads, kOwnerBytes, block, int64_t{sides.kv_heads} * sides.dim,
         per_slot, sums);
}

template <class E>
void Gathered<E>::clear(T* sums, int64_t size) {
  launch(clear_sums<T>, blocks_for(size), kThreads, 0, sums, size);
}

template <class E>
void Gathered<E>::round(const T* sums, int64_t size, const View& to) {
  launch(round_sums<T>, blocks_for(size), kThreads, 0, sums, size, Row{to.data, to.dtype, 1});
}

template struct Gathered<Half>;
template struct Gathered<BFloat16>;
template struct Gathered<float>;
template struct Gathered<double>;

}  // namespace fulmen::cuda
