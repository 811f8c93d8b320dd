// feeds_repeat and its backward.
#include <ATen/ops/view_as_real.h>

#include "torch_ext/backends.h"
#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

void check_rows(const Checker& check, const char* name, const Tensor& rows, const Tensor& counts) {
  check.that(rows.dim() > 0, name, " should have at least one dimension, got a scalar");
  check.integer("feeds_repeat_times", counts);
}

Tensor with_rows(const Tensor& like, SymInt rows) {
  c10::SymDimVector sizes(like.sym_sizes().begin(), like.sym_sizes().end());
  sizes[0] = std::move(rows);
  return new_output(like, sizes, like.scalar_type());
}

Tensor repeat_kernel(const Tensor& feeds, const Tensor& counts, SymInt size) {
  const Checker check("feeds_repeat", "feeds", feeds);
  check_rows(check, "feeds", feeds, counts);
  check.that(counts.sym_numel().sym_eq(feeds.sym_size(0)), "feeds_repeat_times should have ",
             feeds.sym_size(0), " elements, one for each row of feeds, got ", counts.sym_numel());
  check.that(size.sym_ge(0), "output_feeds_size should be at least 0, got ", size);
  Tensor repeated = with_rows(feeds, size);
  if (feeds.is_meta() || repeated.numel() == 0) return repeated;

  const int64_t width = repeated.numel() / repeated.size(0), element = feeds.element_size();
  Tensor rows = feeds.reshape({feeds.size(0), width});
  if (width > 1 && rows.stride(1) != 1) rows = rows.contiguous();
  const Tensor flat_counts = counts.reshape({-1});
  Backend(feeds)->repeat({view_of(flat_counts).row(), rows.size(0), repeated.size(0),
                          width * element, bytes_of(rows), bytes_of(repeated),
                          rows.stride(0) * element});
  return repeated;
}

Tensor repeat_backward(const Tensor& grad, const Tensor& counts) {
  const Checker check("feeds_repeat", "grad", grad);
  check_rows(check, "grad", grad, counts);
  if (!grad.is_complex()) check.floating("grad", grad);
  Tensor sums = with_rows(grad, counts.sym_numel());
  if (grad.is_meta() || sums.numel() == 0) return sums;

  const auto real = [](const Tensor& t) { return t.is_complex() ? at::view_as_real(t) : t; };
  const Tensor from = real(grad).contiguous(), to = real(sums), flat_counts = counts.reshape({-1});
  const int64_t width = to.numel() / to.size(0);
  Backend(grad)->repeat_backward({view_of(flat_counts).row(), to.size(0), from.size(0), width,
                                  bytes_of(to), bytes_of(from), width, dtype_of(to)});
  return sums;
}

Tensor feeds_repeat(const Tensor& feeds, const Tensor& counts, SymInt size) {
  return call<repeat_kernel>("fulmen::_feeds_repeat", feeds, counts, std::move(size));
}

// Such as the counts' sum. Reading it waits for its device.
Tensor repeat_to_tensor(const Tensor& feeds, const Tensor& counts, const Tensor& size) {
  Checker("feeds_repeat", "output_feeds_size", size).integer("output_feeds_size", size);
  return feeds_repeat(feeds, counts, size.item().toSymInt());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fulmen, library) {
  define_front<feeds_repeat>(
      library,
      "feeds_repeat(Tensor feeds, Tensor feeds_repeat_times, SymInt output_feeds_size) -> Tensor");
  define_front<repeat_to_tensor>(library,
                                 "feeds_repeat.Tensor(Tensor feeds, Tensor feeds_repeat_times, "
                                 "Tensor output_feeds_size) -> Tensor");
  define_kernel<repeat_kernel>(
      library,
      "_feeds_repeat(Tensor feeds, Tensor feeds_repeat_times, SymInt output_feeds_size) -> Tensor");
  define_kernel<repeat_backward>(
      library, "_feeds_repeat_backward(Tensor grad, Tensor feeds_repeat_times) -> Tensor");
}

}  // namespace fulmen
