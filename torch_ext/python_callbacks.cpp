#include "torch_ext/python_callbacks.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "csrc/cpu/interrupt.h"

namespace fulmen {
namespace {

// Straight to the kernel: no dispatch mode or profiler sees the call. The result is None where the
// library was loaded without its Python package.
c10::IValue call_python(const char* name) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
  if (!op) return {};
  torch::jit::Stack stack;
  op->callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  return stack.at(0);
}

}  // namespace

void cpu::run_signal_handlers() { call_python("fulmen_python::run_signal_handlers"); }

void register_python_rules() { call_python("fulmen_python::register_rules"); }

void prepare_to_trace() {
  TORCH_CHECK(!call_python("fulmen_python::prepare_to_trace").isNone(),
              "fulmen: to compile, export or trace these operators, import fulmen first");
}

std::string default_group_name() {
  return call_python("fulmen_python::default_group_name").toOptional<std::string>().value_or("");
}

}  // namespace fulmen
