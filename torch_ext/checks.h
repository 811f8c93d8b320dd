// Argument checks. Each names the operator, the argument, what was expected and what came, and
// works on symbolic sizes without pinning them.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <optional>
#include <string_view>

namespace fulmen {

using at::Tensor;
using c10::SymInt;
using OptionalTensor = std::optional<Tensor>;
using GroupName = std::optional<std::string_view>;

constexpr std::nullopt_t kAny = std::nullopt;

// Of symbolic sizes it is checked when the graph runs, and pins neither.
inline bool same(const SymInt& a, const SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated()) return a == b;
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

inline bool is_one(const SymInt& size) {
  return size.is_heap_allocated() ? TORCH_GUARD_OR_FALSE(size.sym_eq(1)) : size == 1;
}

class Checker {
 public:
  // `anchor` is the argument whose device all the others share.
  Checker(const char* op, const char* anchor_name, const Tensor& anchor)
      : op_(op), anchor_name_(anchor_name), device_(anchor.device()) {}

  template <class... Parts>
  void that(bool condition, const Parts&... message) const {
    TORCH_CHECK(condition, "fulmen.", op_, ": ", message...);
  }

  template <class... Parts>
  void that(const c10::SymBool& condition, const Parts&... message) const {
    that(condition.expect_true(__FILE__, __LINE__), message...);
  }

  // `layout` is how the docs write the shape; a size left as kAny is free.
  void shape(const char* name, const Tensor& tensor, const char* layout,
             std::initializer_list<std::optional<SymInt>> sizes) const;

  void divides(const char* name, const SymInt& kv_heads, const char* other,
               const SymInt& heads) const;

  // Kernels size their workspaces by it.
  void head_size(const char* name, const SymInt& size) const;

  // Expanded tensors can have sizes that no memory holds. This keeps offsets from overflowing.
  void addressable(c10::IntArrayRef sizes) const;

  void one_of(const char* name, at::ScalarType dtype,
              std::initializer_list<at::ScalarType> allowed) const;

  // These check the device too.
  void dtype(const char* name, const Tensor& tensor,
             std::initializer_list<at::ScalarType> allowed) const;
  void floating(const char* name, const Tensor& tensor) const;
  void integer(const char* name, const Tensor& tensor) const;
  void device(const char* name, const Tensor& tensor) const;

 private:
  const char* op_;
  const char* anchor_name_;
  at::Device device_;
};

}  // namespace fulmen
