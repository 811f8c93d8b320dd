// What a public operator (a composite *front*) needs to call its private one, and to register both.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "torch_ext/python_callbacks.h"
#include "torch_ext/tensors.h"

namespace fulmen {

inline bool has_derivative(const Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

inline bool has_derivative(const OptionalTensor& tensor) {
  return tensor && has_derivative(*tensor);
}

template <class T>
bool has_derivative(const T&) {
  return false;
}

inline bool in_torch_func() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

// Whether a kernel may read its memory with nothing in between: no subclass, mode or transform
// watches it, and no derivative is wanted.
inline bool is_plain(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !has_derivative(tensor) && !in_torch_func();
}

// Calls the operator that `Kernel` implements through the dispatcher, so that autograd, vmap and
// tracing see it.
template <auto Kernel, class... Args>
auto call(const char* name, Args&&... args) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_pointer_t<decltype(Kernel)>>();
  // The autograd kernel would box the arguments, which a small call that needs none would notice.
  std::optional<at::AutoDispatchBelowAutograd> no_autograd;
  if (!in_torch_func() && !(has_derivative(std::as_const(args)) || ...)) no_autograd.emplace();
  return op.call(std::forward<Args>(args)...);
}

template <auto Function>
void define(torch::Library& library, const std::string& schema,
            std::initializer_list<c10::DispatchKey> keys) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  const std::string name = schema.substr(0, schema.find('('));
  for (const auto key : keys) library.impl(name.c_str(), torch::dispatch(key, Function));
}

// Whether it is of a subclass with dispatch rules of its own. It refuses what no kernel can read.
inline bool is_subclass(const Tensor& tensor) {
  if (tensor.key_set().has(c10::DispatchKey::Python)) return true;
  TORCH_CHECK(!tensor.is_nested(), "fulmen: tensors should be dense, got a nested one");
  TORCH_CHECK(tensor.layout() == at::kStrided, "fulmen: tensors should be dense, got the layout ",
              tensor.layout());
  return false;
}

inline bool is_subclass(const OptionalTensor& tensor) { return tensor && is_subclass(*tensor); }

template <class T>
bool is_subclass(const T&) {
  return false;
}

template <auto Front>
struct Traceable;

template <class Result, class... Args, Result (*Front)(Args...)>
struct Traceable<Front> {
  static Result call(Args... args) {
    using c10::impl::TorchDispatchModeTLS;
    if (TorchDispatchModeTLS::any_modes_set() || (is_subclass(args) || ...)) {
      register_python_rules();
      if (TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) prepare_to_trace();
    }
    return Front(std::forward<Args>(args)...);
  }
};

template <auto Front>
void define_front(torch::Library& library, const std::string& schema) {
  define<&Traceable<Front>::call>(library, schema,
                                  {c10::DispatchKey::CompositeImplicitAutograd,
                                   c10::DispatchKey::FuncTorchBatchedDecomposition});
}

// One function checks and allocates for every device, and launches unless that device is Meta.
template <auto Kernel>
void define_kernel(torch::Library& library, const std::string& schema) {
  define<Kernel>(library, schema,
                 {c10::DispatchKey::CPU, c10::DispatchKey::Meta,
#ifdef FULMEN_WITH_CUDA
                  c10::DispatchKey::CUDA
#endif
                 });
}

// The same for a function that is written in ATen operators, and so runs on any device.
template <auto Kernel>
void define_composite(torch::Library& library, const std::string& schema) {
  define<Kernel>(library, schema,
                 {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta});
}

}  // namespace fulmen
