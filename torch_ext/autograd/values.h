// An operator's arguments by name. One operator's rule calls another with those that it takes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "torch_ext/checks.h"

namespace fulmen {

using c10::IValue;
using Tensors = std::vector<Tensor>;

class Values {
 public:
  // A name is a literal, or belongs to a schema.
  using Entry = std::pair<std::string_view, IValue>;

  Values(std::initializer_list<Entry> entries = {}) : entries(entries) {}

  // Null for a name that is absent, for which the others throw.
  const IValue* find(std::string_view name) const;
  const IValue& operator[](std::string_view name) const;
  // Undefined for None.
  Tensor tensor(std::string_view name) const;

  // An undefined tensor becomes None.
  Values& set(std::string_view name, IValue value);
  Values only(std::initializer_list<std::string_view> names) const;

  // These values, and in place of any of them the `others`.
  Values operator|(const Values& others) const;

  std::vector<Entry> entries;
};

// Through the dispatcher, so that autograd, vmap and tracing see the call.
Tensors call_by_name(const std::string& op, const Values& arguments);

}  // namespace fulmen
