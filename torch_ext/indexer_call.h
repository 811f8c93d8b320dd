// The arguments that every indexer operator shares: checked once, then turned into a launch.
#pragma once

#include <tuple>

#include "csrc/indexer.h"
#include "torch_ext/dispatch.h"
#include "torch_ext/mask_arguments.h"

namespace fulmen {

using MaxKeys = std::optional<SymInt>;
using GradientTensors = std::tuple<Tensor, Tensor, Tensor>;

// What a front does to the shared arguments before it calls its private operator.
struct FrontArguments {
  FrontArguments(const char* op, const Tensor& q, const Tensor& k, const Tensor& w,
                 const MaskArguments& mask, std::optional<bool> causal);

  template <auto Kernel, class... Rest>
  auto call(const char* name, const Rest&... rest) const {
    return Masked<Kernel>::call(name, q, k, w, mask, rest...);
  }

  Tensor q, k, w;
  MaskArguments mask;
};

class IndexerCall {
 public:
  IndexerCall(const char* op, const Tensor& q, const Tensor& k, const Tensor& w,
              const MaskArguments& mask, bool relu);

  // Each of these checks its arguments.
  void set_teacher(const Tensor& attn_q, const Tensor& attn_k, const OptionalTensor& attn_lse,
                   double attn_scale, int64_t pool_size, std::string_view pool);
  void set_max_keys(const MaxKeys& max_keys);
  View per_pair(const char* name, const Tensor& tensor) const;
  View per_row(const char* name, const Tensor& tensor) const;

  // Each of these allocates what the launch will write.
  Tensor new_result(c10::SymIntArrayRef sizes) const;
  GradientTensors new_gradients();
  GradientTensors new_gradients(at::ScalarType dq, at::ScalarType dk, at::ScalarType dw);

  // With a group, the teacher's heads are sharded over its ranks.
  void launch(const IndexerJob& job, GroupName head_group = {});
  // For a job whose only results they are.
  GradientTensors launch_for_gradients(const IndexerJob& job, GroupName head_group = {});

  const Checker check;
  MaskArguments mask;
  SymInt batch, queries, keys;
  SymInt columns;  // of a tensor with a value for each pair: keys, or slots
  IndexerParams params;

 private:
  const Tensor &q_, &k_, &w_;
};

}  // namespace fulmen
