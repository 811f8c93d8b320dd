// What a public operator (a composite *front*) needs to call its private one, and to register both.
#pragma once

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

template <auto Front>
struct Traceable;

template <class Result, class... Args, Result (*Front)(Args...)>
struct Traceable<Front> {
  static Result call(Args... args) {
    using c10::impl::TorchDispatchModeTLS;
    if (TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) prepare_to_trace();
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
