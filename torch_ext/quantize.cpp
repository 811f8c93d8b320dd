// fake_quantize.
#include "torch_ext/backends.h"
#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

Tensor quantize_kernel(const Tensor& x, std::string_view format) {
  const Checker check("fake_quantize", "x", x);
  check.that(format == "fp8" || format == "fp4", "format should be 'fp8' or 'fp4', got '", format,
             "'");
  check.that(x.dim() > 0, "x should have at least one dimension, got a scalar");
  check.floating("x", x);
  Tensor rounded = new_output_like(x);
  if (x.is_meta() || x.numel() == 0) return rounded;
  const Tensor rows = x.reshape({-1, x.size(-1)});
  Backend(x)->quantize({view_of(rows), view_of(rounded.view(rows.sizes())), rows.size(0),
                        rows.size(1), format == "fp8" ? kE4m3 : kE2m1});
  return rounded;
}

Tensor fake_quantize(const Tensor& x, std::string_view format) {
  return call<quantize_kernel>("fulmen::_fake_quantize", x, format);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<fake_quantize>(library, "fake_quantize(Tensor x, str format) -> Tensor");
  define_kernel<quantize_kernel>(library, "_fake_quantize(Tensor x, str format) -> Tensor");
}

}  // namespace fulmen
