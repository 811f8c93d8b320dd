// Attention's two passes between guards, against the portable fp64 kernel.
#include <cstdlib>

#include "csrc/cpu/kernels.h"
#include "test/emulator/machine.h"
#include "test/kernels/harness.h"

namespace fulmen::test {
namespace {

struct Shape {
  int64_t batch, queries, keys, slots, heads, kv_heads, dim, value_dim;
  const char* workspace_kib;
  enum { kListed, kAscending, kCausal, kRanged } mask = kListed;
  int64_t block_size = 1;    // with more than 1, blocks also have ranges and starts
  int64_t page_size = 0;     // with any, the keys are paged, and only the forward pass runs
  int multiprocessors = 82;  // with 1, queries share their keys
};

constexpr int kPages = 5;

const Shape kShapes[] = {
    {1, 1, 1, 1, 1, 1, 1, 1, "1024"},         // seven spare warps
    {2, 5, 7, 3, 6, 2, 7, 5, "40"},           // misaligned rows; blocks that straddle the batch
    {1, 2, 70, 131, 65, 1, 136, 72, "9999"},  // one head, slot and chunk past a whole tile
    {1, 19, 9, 0, 3, 3, 8, 8, "1"},           // no slots; a row at a time
    {1, 40, 9, 35, 4, 2, 80, 32,
     "9999"},  // few heads of whole vectors, on keys that are used often
    {2, 2, 9, 131, 17, 1, 64, 64, "9999"},   // fused, with the keys split; a head past a whole tile
    {1, 43, 9, 33, 2, 2, 128, 128, "9999"},  // fused and whole
    {1, 257, 131, 65, 1, 1, 8, 8, "9999", Shape::kAscending},    // a query past a whole tile
    {1, 257, 131, 65, 3, 1, 16, 32, "9999", Shape::kAscending},  // the same, read in place
    {1, 1, 2, 0, 1, 1, 1, 1, "1", Shape::kCausal},               // seven spare warps
    {2, 7, 5, 0, 6, 2, 7, 5, "1", Shape::kCausal},               // misaligned, and empty, rows
    {1, 129, 131, 0, 2, 1, 72, 136, "1", Shape::kCausal},  // one past a whole tile, and a slice
    {2, 19, 99, 0, 3, 3, 8, 24, "1", Shape::kRanged},
    {2, 19, 43, 36, 4, 2, 24, 40, "40", Shape::kListed, 4},       // ragged blocks at both ends
    {1, 3, 43, 35, 17, 1, 64, 64, "9999", Shape::kListed, 5},     // the same, fused
    {2, 3, 42, 36, 4, 2, 24, 7, "40", Shape::kListed, 4, 6},      // blocks across pages, and holes
    {1, 3, 42, 140, 2, 1, 64, 64, "9999", Shape::kListed, 4, 6},  // the same, fused and split
    {2, 19, 43, 36, 4, 1, 64, 64, "1", Shape::kListed, 4, 0, 1},  // runs, whose lists repeat keys
    {1, 23, 75, 33, 3, 1, 64, 64, "9999", Shape::kAscending, 1, 0, 1},  // runs with a spare row
    {2, 9, 42, 8, 8, 1, 128, 128, "9999", Shape::kListed, 4, 6, 1},     // runs in pages
};

std::vector<Array> run(const Kernels& kernels, Dtype dtype, const Shape& s, bool deterministic) {
  setenv("FULMEN_CUDA_WORKSPACE_KIB", s.workspace_kib, 1);
  emulator::card.multiprocessors = s.multiprocessors;
  const Dtype wide = dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
  const auto per_query = [&](int64_t dim) {
    return Array(dtype, {s.batch, s.queries, s.heads, dim});
  };
  const auto per_key = [&](int64_t dim) {
    return Array(dtype, {s.page_size ? kPages : s.batch, s.page_size ? s.page_size : s.keys,
                         s.kv_heads, dim});
  };
  const auto per_head = [&] { return Array(wide, {s.batch, s.heads, s.queries}); };
  Array q = per_query(s.dim), k = per_key(s.dim), v = per_key(s.value_dim), sink(wide, {s.heads});
  Array indices(Dtype::kInt32, {s.batch, s.queries, s.slots / s.block_size});
  Array grad_out = per_query(s.value_dim), grad_lse = per_head();
  const std::vector<Array> out{per_query(s.value_dim), per_head(),           per_query(s.dim),
                               per_key(s.dim),         per_key(s.value_dim), per_head()};

  AttentionParams p{{s.batch, s.queries, s.keys}, s.heads, s.kv_heads, s.dim, s.value_dim};
  p.q = q.randomise(-8, 8, 0.125).view();
  p.k = k.randomise(-9, 9, 0.125).view();
  p.v = v.randomise(-7, 7, 0.125).view();
  Array ranges(Dtype::kInt32, {s.batch, s.queries, 2});
  if (s.mask == Shape::kListed) {
    p.indices =
        indices.randomise(s.keys > 1 ? -2 : 0, s.keys > 1 ? s.keys / s.block_size + 1 : 0, 1)
            .view();
    p.slots = s.slots;
  }
  if (s.mask == Shape::kAscending) {
    for (int64_t i = 0; i < indices.size(); ++i) indices.set(i, i % s.slots * 2 + i % 7 / 4 + 2);
    p.indices = indices.view(), p.slots = s.slots;
  }
  if (s.mask == Shape::kRanged) p.key_range = ranges.randomise(-3, s.keys + 3, 1).view();
  Array starts(Dtype::kInt32, {s.batch, s.queries}), used(Dtype::kInt32, {s.batch});
  if (s.block_size > 1) {
    p.block_size = s.block_size;
    p.block_start = starts.randomise(-7, 7, 1).view();
    for (int64_t i = 0; i < ranges.size(); ++i) ranges.set(i, i % 2 * (s.keys - 3) + i % 7 - 1);
    p.key_range = ranges.view();
  }
  Array table(Dtype::kInt32, {s.batch, s.page_size ? s.keys / s.page_size : 0});
  if (s.page_size) {
    p.page_table = table.randomise(-1, kPages, 1).view();
    p.seqused_k = used.randomise(s.keys - 9, s.keys + 3, 1).view();
    p.sequences = s.batch, p.page_size = s.page_size, p.pages = kPages;
  }
  p.causal = s.mask == Shape::kCausal;
  p.sink = sink.randomise(-4, 4, 0.25).view();
  p.scale = 0.25;
  p.deterministic = deterministic;
  p.out = out[0].view(), p.lse = out[1].view();
  kernels.attention(p);
  if (s.page_size) return {out[0], out[1]};
  AttentionParams backward = p;
  backward.grad_out = grad_out.randomise(-5, 5, 0.25).view();
  backward.grad_lse = grad_lse.randomise(1, 6, 0.25).view();
  backward.dq = out[2].view(), backward.dk = out[3].view();
  backward.dv = out[4].view(), backward.dsink = out[5].view();
  kernels.attention(backward);
  return out;
}

FULMEN_KERNEL_SUITE(Attention);

TEST_P(Attention, BothPasses) {
  const char* names[] = {"out", "lse", "dq", "dk", "dv", "dsink"};
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(testing::Message() << "shape " << &shape - kShapes);
    const auto exact = run(cpu::portable::kKernels, Dtype::kFloat64, shape, true);
    for (const bool deterministic : {true, false}) {
      const auto actual = run(kernels(), dtype(), shape, deterministic);
      const Dtype wide = dtype() == Dtype::kFloat64 ? dtype() : Dtype::kFloat32;
      for (size_t i = 0; i < exact.size(); ++i)
        expect_close(names[i], actual[i], exact[i], i == 1 ? wide : dtype());
    }
  }
  emulator::card.multiprocessors = Shape{}.multiprocessors;
}

}  // namespace
}  // namespace fulmen::test
