#include "torch_ext/autograd/values.h"

namespace fulmen {

const IValue* Values::find(std::string_view name) const {
  for (const auto& [key, value] : entries) {
    if (key == name) return &value;
  }
  return nullptr;
}

const IValue& Values::operator[](std::string_view name) const {
  const IValue* value = find(name);
  TORCH_INTERNAL_ASSERT(value, "fulmen: a gradient's rule has no value named ", name);
  return *value;
}

Tensor Values::tensor(std::string_view name) const {
  const IValue& value = (*this)[name];
  return value.isNone() ? Tensor() : value.toTensor();
}

Values& Values::set(std::string_view name, IValue value) {
  if (value.isTensor() && !value.toTensor().defined()) value = IValue();
  const auto is_named = [&](const Entry& entry) { return entry.first == name; };
  const auto found = std::find_if(entries.begin(), entries.end(), is_named);
  (found == entries.end() ? entries.emplace_back(name, IValue()) : *found).second =
      std::move(value);
  return *this;
}

Values Values::only(std::initializer_list<std::string_view> names) const {
  Values kept;
  kept.entries.reserve(names.size() + 5);
  for (const std::string_view name : names) kept.entries.emplace_back(name, (*this)[name]);
  return kept;
}

Values Values::operator|(const Values& others) const {
  Values joined = *this;
  for (const auto& [name, value] : others.entries) joined.set(name, value);
  return joined;
}

Tensors call_by_name(const std::string& name, const Values& arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("fulmen::" + name).c_str(), "");
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    stack.push_back(arguments[argument.name()]);
  }
  op.callBoxed(stack);
  Tensors results;
  for (IValue& result : stack) results.push_back(std::move(result).toTensor());
  return results;
}

}  // namespace fulmen
