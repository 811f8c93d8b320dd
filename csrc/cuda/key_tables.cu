// key_ranges, block_keys and the tail's keys.
#include "csrc/cuda/block.cuh"
#include "csrc/cuda/kernels.h"

namespace fulmen::cuda {
namespace {

// For each batch entry: where its documents begin and the last ends, how many keys the earlier ones
// have produced, and how many documents there are.
struct Documents {
  int64_t *starts, *produced, *counts, stride;
};

// A block for each batch entry.
FULMEN_KERNEL(kThreads)
find_documents(const KeyRangeParams p, const Documents found) {
  const int64_t b = block_index();
  int64_t *starts = found.starts + b * found.stride, count = p.documents, produced = 0;
  for (int64_t first = 0; p.ids && first < p.queries; first += kThreads) {
    const int64_t t = first + thread_index();
    const Row ids = p.ids.row(b);
    const bool is_start =
        t < p.queries && (t == 0 || p.starts_document(ids.integer(t), ids.integer(t - 1)));
    const Scan scan = scan_block(is_start);
    if (is_start) starts[count + scan.before] = t;
    count += scan.total;
  }
  for_each_in_block({p.ids ? count : 0, count + 1}, [&](int64_t i) {
    starts[i] = p.ids ? p.queries : p.cu_seqlens_q.row().integer(i);
  });
  sync_block();
  for (int64_t first = 0; first < count; first += kThreads) {
    const int64_t i = first + thread_index();
    const Scan scan = scan_block(i < count ? p.keys_for({starts[i], starts[i + 1]}) : 0);
    if (i < count) found.produced[b * found.stride + i] = produced + scan.before;
    produced += scan.total;
  }
  if (thread_index() == 0) found.counts[b] = count;
}

FULMEN_KERNEL(kThreads)
write_ranges(const KeyRangeParams p, const Documents found) {
  for_each_in_grid(p.batch * p.queries, [&](int64_t row) {
    const int64_t b = row / p.queries, t = row % p.queries;
    const auto write = [&](const KeyRangeParams::Document& own) {
      p.write(b, t, own, own.queries.contains(t) && !(p.ids && p.ids.row(b).integer(t) < 0));
    };
    if (found.stride == 0) return write(p.document(b, {0, p.queries}, 0));
    const int64_t* starts = found.starts + b * found.stride;
    int64_t low = 0, high = found.counts[b];
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (starts[middle] <= t ? low : high) = middle;
    }
    const int64_t produced = found.produced[b * found.stride + low];
    write(p.document(low, {starts[low], starts[low + 1]}, produced));
  });
}

FULMEN_KERNEL(kThreads)
list_keys(const BlockKeyParams p) {
  for_each_in_grid(p.batch * p.queries * p.slots, [&](int64_t i) {
    const int64_t row = i / p.slots;
    p.listed[i] = static_cast<int32_t>(p.list(row / p.queries, row % p.queries).key(i % p.slots));
  });
}

// A block for each query.
FULMEN_KERNEL(kThreads)
sample_tail(const TailKeyParams p) {
  const int64_t row = block_index();
  const KeyList list = p.list(row / p.queries, row % p.queries);
  const int bits = p.run_bits(list.seen);
  int32_t* listed = p.listed + row * p.size;
  for_each_in_block({0, p.size},
                    [&](int64_t run) { listed[run] = p.sample(list.seen, bits, run); });
  if (thread_index() == 0) p.log_weight[row] = p.log_of(bits);
  sync_block();
  // It only stores, so a key that is selected twice makes no race that matters.
  for_each_in_block({0, p.slots}, [&](int64_t slot) {
    const int64_t key = list.key(slot), run = (key - list.seen.begin) >> bits;
    if (key >= 0 && p.sample(list.seen, bits, run) == key) listed[run] = -1;
  });
}

}  // namespace

void key_ranges(const KeyRangeParams& p) {
  const int64_t stride = p.ids ? p.queries + 1 : (p.cu_seqlens_q ? p.documents + 1 : 0);
  const Buffer<int64_t> starts{p.batch, stride}, produced{p.batch, stride}, counts{p.batch};
  const Documents found{starts.data(), produced.data(), counts.data(), stride};
  launch(find_documents, stride > 0 ? p.batch : 0, kThreads, kReduceBytes, p, found);
  launch(write_ranges, blocks_for(p.batch * p.queries), kThreads, 0, p, found);
}

void block_keys(const BlockKeyParams& p) {
  launch(list_keys, blocks_for(p.batch * p.queries * p.slots), kThreads, 0, p);
}

void tail_keys(const TailKeyParams& p) { launch(sample_tail, p.batch * p.queries, kThreads, 0, p); }

}  // namespace fulmen::cuda
