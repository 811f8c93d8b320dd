// feeds_repeat and its backward are each other's gradient. fake_quantize's passes straight through.
#include "torch_ext/autograd/rule.h"

namespace fulmen {
namespace {

Values save_counts(Values call, const Tensors&, const Wanted&) {
  return call.only({"feeds_repeat_times"});
}

Values sum_copies(const BackwardPass& pass) {
  const Values call = pass.saved | Values{{"grad", pass.grads[0]}};
  return {{"feeds", call_by_name("_feeds_repeat_backward", call)[0]}};
}

Values repeat_again(const BackwardPass& pass) {
  const Values call{{"feeds", pass.grads[0]}, {"output_feeds_size", pass.wanted("grad")->shape[0]}};
  return {{"grad", call_by_name("_feeds_repeat", pass.saved | call)[0]}};
}

}  // namespace

TORCH_LIBRARY_IMPL(fulmen, Autograd, library) {
  add_rule(library, "_feeds_repeat",
           {"feeds_repeat", sum_copies, save_counts, 1, linear_map("_feeds_repeat")});
  add_rule(library, "_feeds_repeat_backward",
           {"feeds_repeat", repeat_again, save_counts, 1, linear_map("_feeds_repeat_backward")});
  add_rule(library, "_fake_quantize",
           {"fake_quantize", [](const BackwardPass& pass) { return Values{{"x", pass.grads[0]}}; },
            [](auto&&...) { return Values(); }});
}

}  // namespace fulmen
