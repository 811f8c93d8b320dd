// Trains an indexer with libtorch and fulmen's library, and prints the first and the last loss.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/randn.h>
#include <dlfcn.h>

#include <cstdio>
#include <map>

// Calls a public operator. Arguments that are not named take their defaults.
at::Tensor call(const char* name, const std::map<std::string, c10::IValue>& named) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto found = named.find(argument.name());
    stack.push_back(found != named.end() ? found->second : argument.default_value().value());
  }
  op.callBoxed(stack);
  return stack[0].toTensor();
}

int main(int, char** arguments) {
  if (dlopen(arguments[1], RTLD_NOW) == nullptr) return std::puts(dlerror()), 1;
  const at::Tensor x = at::randn({1, 64, 16}), teacher = x.view({1, 64, 2, 8});
  const at::Tensor weight = at::randn({16, 4 * 16 + 16 + 4}).mul(0.1).requires_grad_();
  constexpr int kSteps = 200;
  for (int step = 0; step <= kSteps; ++step) {
    const auto parts = call("fulmen::matmul", {{"a", x}, {"b", weight}}).split({64, 16, 4}, 2);
    const at::Tensor loss = call("fulmen::indexer_kl_loss", {{"q", parts[0].unflatten(2, {4, 16})},
                                                             {"k", parts[1]},
                                                             {"w", parts[2] * 0.1 + 0.1},
                                                             {"attn_q", teacher},
                                                             {"attn_k", teacher},
                                                             {"attn_scale", 0.35}});
    if (step % kSteps == 0) std::printf("%f\n", loss.item<double>());
    loss.backward();
    weight.detach().sub_(weight.grad(), 0.3);
    weight.mutable_grad().zero_();
  }
}
