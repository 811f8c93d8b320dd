// The kernels that go once over each row, between guards, against the portable fp64 ones.
#include "csrc/cpu/kernels.h"
#include "test/kernels/harness.h"

namespace fulmen::test {
namespace {

Dtype widened(Dtype dtype) { return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32; }

template <typename Run>
void compare(const Kernels& kernels, Dtype dtype, Run run) {
  const std::vector<Array> actual = run(kernels, dtype);
  const std::vector<Array> exact = run(cpu::portable::kKernels, Dtype::kFloat64);
  for (size_t i = 0; i < actual.size(); ++i) {
    expect_close(std::to_string(i).c_str(), actual[i], exact[i], dtype);
  }
}

FULMEN_KERNEL_SUITE(Rows);

TEST_P(Rows, Merge) {
  for (const int64_t dim : {1, 7, 64, 131}) {
    compare(kernels(), dtype(), [&](const Kernels& kernels, Dtype dtype) {
      const auto out = [&] { return Array(dtype, {2, 5, 3, dim}); };
      const auto lse = [&] { return Array(widened(dtype), {2, 3, 5}); };
      const auto some = [](Array array, int most) { return array.randomise(-most, most, 0.125); };
      const std::vector<Array> in{some(out(), 7), some(lse(), 8),  some(out(), 9),
                                  some(lse(), 6), some(out(), 10), some(lse(), 5)};
      const std::vector<Array> results{out(), lse(), out(), lse(), out(), lse()};
      MergeParams p{2, 5, 3, dim};
      p.a = {in[0].view(), in[1].view(), results[2].view(), results[3].view()};
      p.b = {in[2].view(), in[3].view(), results[4].view(), results[5].view()};
      p.out = results[0].view(), p.lse = results[1].view();
      kernels.merge(p);
      p.grad_out = in[4].view(), p.grad_lse = in[5].view();
      kernels.merge(p);
      return results;
    });
  }
}

TEST_P(Rows, Projection) {
  for (const int64_t dim : {6, 33, 130}) {
    compare(kernels(), dtype(), [&](const Kernels& kernels, Dtype dtype) {
      const auto some = [](Dtype dtype, std::vector<int64_t> sizes) {
        return Array(dtype, sizes).randomise(-8, 9, 0.125);
      };
      const Dtype wide = widened(dtype);
      const int64_t pairs = dim / 2 - 1;
      const Array q = some(dtype, {2, 5, 3, dim}), k = some(dtype, {2, 5, dim});
      const Array w = some(wide, {2, 5, 3}), x = some(dtype, {2, 5, dim + 3});
      const Array gain = some(dtype, {dim}), bias = some(dtype, {3});
      const Array angles = some(wide, {2, 5, pairs});
      ProjectionParams p{2, 5, dim + 3, 3, dim, pairs, q.view(), k.view(), w.view(), x.view()};
      p.gain = p.shift = gain.view(), p.bias = bias.view(), p.cos = p.sin = angles.view();
      p.interleaved = dim % 2, p.eps = 1e-6, p.w_scale = 0.5;
      p.q_out = p.q, p.cache = p.k, p.pages = 2, p.page_size = 5;
      kernels.finish_projection(p);
      return std::vector{q, k, w};
    });
  }
}

TEST_P(Rows, KeyTables) {
  for (const int64_t queries : {1, 33, 1031}) {
    Array ids(Dtype::kInt64, {2, queries}), ranges(Dtype::kInt32, {2, queries, 2});
    Array blocks(Dtype::kInt32, {2, queries, 3}), listed(Dtype::kInt32, {2, queries, 15});
    for (int64_t i = 0; i < ids.size(); ++i) ids.set(i, i % queries % 300);
    KeyRangeParams p{2, queries};
    p.ids = ids.view(), p.ids_are_positions = true, p.ranges = ranges.view();
    kernels().key_ranges(p);
    BlockKeyParams keys{{2, queries, queries}, reinterpret_cast<int32_t*>(listed.data())};
    keys.key_range = ranges.view(), keys.indices = blocks.randomise(-1, 90, 1).view();
    keys.slots = 15, keys.block_size = 5;
    kernels().block_keys(keys);
    Array sampled(Dtype::kInt32, {2, queries, 7}), weights(Dtype::kFloat32, {2, queries});
    const TailKeyParams tail{keys, 7, 3, reinterpret_cast<int32_t*>(sampled.data()),
                             reinterpret_cast<float*>(weights.data())};
    kernels().tail_keys(tail);

    for (int64_t i = 0; i < ids.size(); ++i) {
      const int64_t t = i % queries, first = t / 300 * 300;
      ASSERT_EQ(ranges.get(2 * i), first);
      ASSERT_EQ(ranges.get(2 * i + 1), t + 1);
      for (int64_t slot = 0; slot < 15; ++slot) {
        const double key = 5 * blocks.get(3 * i + slot / 5) + slot % 5;
        ASSERT_EQ(listed.get(15 * i + slot), key >= first && key <= t ? key : -1);
      }
      const int bits = tail.run_bits({first, t + 1});
      ASSERT_EQ(weights.get(i), tail.log_of(bits));
      for (int64_t run = 0; run < 7; ++run) {
        int32_t key = tail.sample({first, t + 1}, bits, run);
        for (int64_t slot = 0; slot < 15; ++slot) key = listed.get(15 * i + slot) == key ? -1 : key;
        ASSERT_EQ(sampled.get(7 * i + run), key);
      }
    }
  }
}

}  // namespace
}  // namespace fulmen::test
