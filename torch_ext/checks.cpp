#include "torch_ext/checks.h"

#include <algorithm>
#include <sstream>
#include <vector>

namespace fulmen {
namespace {

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace

void Checker::shape(const char* name, const Tensor& tensor, const char* layout,
                    std::initializer_list<std::optional<SymInt>> sizes) const {
  bool matches = tensor.dim() == static_cast<int64_t>(sizes.size());
  for (int64_t d = 0; matches && d < tensor.dim(); ++d) {
    const auto& size = sizes.begin()[d];
    matches = !size || same(tensor.sym_size(d), *size);
  }
  if (matches) return;

  std::ostringstream expected;
  if (std::any_of(sizes.begin(), sizes.end(), [](const auto& size) { return size.has_value(); })) {
    for (const auto& size : sizes) {
      expected << (&size == sizes.begin() ? " = [" : ", ") << (size ? c10::str(*size) : "*");
    }
    expected << "]";
  }
  that(false, name, " should have shape ", layout, expected.str(), ", got ", tensor.sym_sizes());
}

void Checker::divides(const char* name, const SymInt& kv_heads, const char* other,
                      const SymInt& heads) const {
  that(kv_heads == 0 ? heads.sym_eq(0) : (heads % kv_heads).sym_eq(0), name,
       "'s heads should divide ", other, "'s ", heads, ", got ", kv_heads);
}

void Checker::head_size(const char* name, const SymInt& size) const {
  constexpr int64_t kLimit = 8192;
  that(size.maybe_as_int().value_or(0) <= kLimit, name, " should have a head size of at most ",
       kLimit, ", got ", size);
}

void Checker::addressable(c10::IntArrayRef sizes) const {
  double extent = 1;
  for (const int64_t size : sizes) extent *= 1.0 + size;
  that(extent < 0x1p52, "the batch, length, heads and head size are too large together, got ",
       sizes);
}

void Checker::dtype(const char* name, const Tensor& tensor,
                    std::initializer_list<at::ScalarType> allowed) const {
  device(name, tensor);
  one_of(name, tensor.scalar_type(), allowed);
}

void Checker::one_of(const char* name, at::ScalarType dtype,
                     std::initializer_list<at::ScalarType> allowed) const {
  if (std::count(allowed.begin(), allowed.end(), dtype) > 0) return;

  std::vector<at::ScalarType> distinct(allowed);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  std::string expected = name_of(distinct[0]);
  for (size_t i = 1; i < distinct.size(); ++i) {
    expected += (i + 1 < distinct.size() ? ", " : " or ") + name_of(distinct[i]);
  }
  that(false, name, " should be ", expected, ", got ", name_of(dtype));
}

void Checker::floating(const char* name, const Tensor& tensor) const {
  dtype(name, tensor, {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble});
}

void Checker::integer(const char* name, const Tensor& tensor) const {
  dtype(name, tensor, {at::kInt, at::kLong});
}

void Checker::device(const char* name, const Tensor& tensor) const {
  that(tensor.device() == device_, name, " should be on ", anchor_name_, "'s device, ", device_,
       ", got ", tensor.device());
}

}  // namespace fulmen
