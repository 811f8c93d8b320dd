// This is a plain Node, as torch.func refuses a C++ autograd::Function.
#include "torch_ext/autograd/rule.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "torch_ext/dispatch.h"

namespace fulmen {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::SavedVariable;
using Sizes = std::vector<SymInt>;

// All that a backward pass takes but its tensors, which are None in `saved`.
struct BackwardPlan {
  template <class Unpack>
  Tensors run(Tensors grads, Unpack unpack, bool is_last_reader) const {
    Tensors gradients(inputs.size());
    if (std::none_of(grads.begin(), grads.end(), std::mem_fn(&Tensor::defined))) return gradients;
    BackwardPass pass{saved, std::move(grads), inputs, results_have_changed, is_last_reader};
    for (size_t i = 0; i < tensor_places.size(); ++i) {
      pass.saved.entries[tensor_places[i]].second = unpack(i);
    }
    const Values found = rule->backward(pass);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const std::string_view name = inputs[i].name;
      if (inputs[i].is_wanted && found.find(name)) gradients[i] = found.tensor(name);
    }
    return gradients;
  }

  const Rule* rule;
  Wanted inputs;  // one for each of the node's edges
  Values saved;
  c10::SmallVector<uint8_t, 16> tensor_places;
  bool results_have_changed = false;
};

class RuleNode : public torch::autograd::Node {
 public:
  RuleNode(const Rule& rule, const std::string& op, const Wanted& inputs)
      : op_(op), plan_{&rule, inputs} {}

  std::string name() const override { return op_ + "Backward"; }

  void save(Values values, const Tensors& results) {
    plan_.saved = std::move(values);
    auto& entries = plan_.saved.entries;
    for (size_t i = 0; i < entries.size(); ++i) {
      if (entries[i].second.isTensor()) plan_.tensor_places.push_back(i);
    }
    tensors_.reserve(plan_.tensor_places.size());
    for (const size_t i : plan_.tensor_places) {
      tensors_.emplace_back(std::exchange(entries[i].second, {}).toTensor(), false);
    }
    for (const Tensor& result : results) {
      versions_.emplace_back(torch::autograd::impl::version_counter(result), result._version());
    }
  }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const bool has_modes = c10::impl::TorchDispatchModeTLS::any_modes_set();
    if (has_modes) register_python_rules();
    const bool is_last_reader = !torch::autograd::get_current_graph_task_keep_graph() &&
                                !c10::GradMode::is_enabled() && !has_modes;
    update(plan_);
    return plan_.run(
        std::move(grads), [&](size_t i) { return tensors_[i].unpack(); }, is_last_reader);
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (SavedVariable& tensor : tensors_) tensor.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    BackwardPlan plan = plan_;
    update(plan);
    args.collect(op_);
    args.collect(plan.results_have_changed);
    for (const Input& input : plan.inputs) {
      args.collect(c10::str(input.name, input.dtype, input.is_wanted));
    }
    for (const auto& [key, value] : plan.saved.entries) args.collect(c10::str(key, '=', value));
    for (const size_t place : plan.tensor_places) args.collect(place);
    args.collect(tensors_, false);
    args.collect(shapes());
  }

  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& saved) override {
    using compiled::IValuePacker;
    std::vector<Sizes> sizes = shapes();
    saved.before(tensors_);
    saved.before(sizes);
    Tensors unpacked;
    for (const SavedVariable& tensor : tensors_) unpacked.push_back(tensor.unpack());
    compiled::PackedArgs packed;
    packed.pack(unpacked);
    packed.pack(sizes);
    update(plan_);
    const auto backward = [traced = plan_](const Tensors& grads,
                                           const std::vector<IValue>& values) {
      compiled::PackedArgs packed(values);
      const auto tensors = packed.unpack<Tensors>();
      BackwardPlan plan = traced;
      Input* input = plan.inputs.begin();
      for (const Sizes& shape : packed.unpack<std::vector<Sizes>>()) {
        (input++)->shape.assign(shape.begin(), shape.end());
      }
      return plan.run(grads, [&](size_t i) { return tensors[i]; }, false);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        saved.get_py_compiler(), "fulmen", backward,
        {IValuePacker<Tensors>::packed_type(), IValuePacker<std::vector<Sizes>>::packed_type()},
        /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    const IValue metadata =
        IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges()));
    Tensors gradients = compiler->call_function(saved.get_py_compiler(), "apply_functional",
                                                function, grads, packed.vec(), metadata);
    saved.after(tensors_);
    saved.after(sizes);
    return gradients;
  }

 private:
  void update(BackwardPlan& plan) const {
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      plan.inputs[i].is_wanted = task_should_compute_output(i);
    }
    for (const auto& [counter, version] : versions_) {
      plan.results_have_changed |= counter.current_version() != version;
    }
  }

  // Compiled autograd lets these vary without compiling again.
  std::vector<Sizes> shapes() const {
    std::vector<Sizes> all;
    for (const Input& input : plan_.inputs)
      all.emplace_back(input.shape.begin(), input.shape.end());
    return all;
  }

  const std::string& op_;
  BackwardPlan plan_;
  std::vector<SavedVariable> tensors_;
  c10::SmallVector<std::pair<c10::VariableVersion, uint32_t>, 2> versions_;  // of the results
};

// Which smart pointer holds a Node depends on PyTorch's version.
template <class T, class Base, class... Args>
auto make_node(const std::shared_ptr<Base>*, const Args&... args) {
  return std::shared_ptr<T>(new T(args...), [](Base* node) { deleteNode(node); });
}

template <class T, class Base, class... Args>
auto make_node(const c10::intrusive_ptr<Base>*, const Args&... args) {
  return c10::make_intrusive<T>(args...);
}

class AutogradKernel : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Rule rule) : rule_(std::move(rule)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const auto& schema = op.schema().arguments();
    const auto given = torch::jit::last(*stack, schema.size());
    Wanted wanted;
    torch::autograd::edge_list edges;
    Values arguments, tangents;
    for (size_t i = 0; i < schema.size(); ++i) {
      if (!given[i].isTensor()) continue;
      const Tensor &tensor = given[i].toTensor(), &tangent = tensor._fw_grad(0);
      if (tangent.defined()) tangents.entries.emplace_back(schema[i].name(), tangent);
      if (!tensor.requires_grad() || !c10::GradMode::is_enabled()) continue;
      wanted.push_back(
          {schema[i].name(), c10::SymDimVector(tensor.sym_sizes()), tensor.scalar_type()});
      edges.reserve(4);
      edges.push_back(torch::autograd::impl::gradient_edge(tensor));
    }
    const bool is_dual = !tangents.entries.empty();
    TORCH_CHECK_NOT_IMPLEMENTED(!is_dual || rule_.tangent, "fulmen.", rule_.public_name,
                                " has no forward-mode derivative");
    if (is_dual || !wanted.empty()) {
      arguments.entries.reserve(schema.size() + 3);  // a rule may add the results
      for (size_t i = 0; i < schema.size(); ++i) {
        arguments.entries.emplace_back(schema[i].name(), given[i]);
      }
    }
    {
      const at::AutoDispatchBelowAutograd below;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (arguments.entries.empty()) return;

    Tensors results;
    for (const IValue& result : torch::jit::last(*stack, op.schema().returns().size())) {
      results.push_back(result.toTensor());
    }
    const Tensor tangent = is_dual ? tangent_of(arguments, tangents, results[0]) : Tensor();
    const Tensor first = results[0];
    if (!wanted.empty()) {
      using NodePointer = decltype(torch::autograd::Edge::function);
      const auto node = make_node<RuleNode>(static_cast<const NodePointer*>(nullptr), rule_,
                                            op.schema().name(), wanted);
      node->set_next_edges(std::move(edges));
      Values saved = rule_.save(std::move(arguments), results, wanted);
      results.resize(std::min(results.size(), rule_.differentiable_results));
      node->save(std::move(saved), results);
      torch::autograd::set_history(results, node);
    }
    if (is_dual) first._set_fw_grad(tangent, 0, false);
  }

 private:
  Tensor tangent_of(Values arguments, const Values& tangents, const Tensor& result) const {
    Values of_each;
    for (auto& [name, value] : arguments.entries) {
      const IValue* tangent = tangents.find(name);
      of_each.entries.emplace_back(name, tangent ? *tangent : IValue());
      if (tangent) value = value.toTensor()._fw_primal(0);
    }
    return rule_.tangent(arguments, of_each, result);
  }

  Rule rule_;
};

}  // namespace

void add_rule(torch::Library& library, const std::string& op, Rule rule) {
  library.impl(op.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                               std::make_unique<AutogradKernel>(std::move(rule))));
}

Rule::Tangent linear_map(const std::string& op) {
  return [op](const Values& arguments, const Values& tangents, const Tensor&) {
    Values call = arguments;
    for (const auto& [name, tangent] : tangents.entries) {
      if (!tangent.isNone()) call.set(name, tangent);
    }
    return call_by_name(op, call)[0];
  };
}

void refuse_derivative(torch::Library& library, const std::string& op,
                       const std::string& public_name, const std::string& advice) {
  const auto refuse = [=](const BackwardPass&) -> Values {
    C10_THROW_ERROR(NotImplementedError,
                    "fulmen." + public_name + " has no second derivative" + advice);
  };
  add_rule(library, op, {public_name, refuse, [](auto&&...) { return Values(); }});
}

}  // namespace fulmen
