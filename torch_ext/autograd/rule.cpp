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
using Names = c10::SmallVector<std::string_view, 8>;
using Sizes = std::vector<SymInt>;

// All that a backward pass takes but its tensors and sizes. A compiled one is specialised on it.
struct BackwardPlan {
  Tensors run(Tensors grads, const Tensors& tensors, const std::vector<Sizes>& sizes,
              bool is_last_reader) const {
    Tensors gradients(inputs.size());
    if (std::none_of(grads.begin(), grads.end(), std::mem_fn(&Tensor::defined))) return gradients;
    BackwardPass pass{constants, std::move(grads), wanted, results_have_changed, is_last_reader};
    auto& saved = pass.saved.entries;
    for (size_t i = 0; i < tensors.size(); ++i) saved.emplace_back(tensor_names[i], tensors[i]);
    for (size_t i = 0; i < sizes.size(); ++i) saved.emplace_back(size_names[i], sizes[i]);
    const Values found = rule->backward(pass);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (wanted(inputs[i])) gradients[i] = found.tensor(inputs[i]);
    }
    return gradients;
  }

  const Rule* rule;
  Names inputs, tensor_names, size_names;  // `inputs` has one for each of the node's edges
  Values constants;
  Wanted wanted;
  bool results_have_changed = false;
};

class RuleNode : public torch::autograd::Node {
 public:
  RuleNode(const Rule& rule, const std::string& op, const Names& inputs)
      : op_(op), plan_{&rule, inputs} {}

  std::string name() const override { return op_ + "Backward"; }

  void save(Values values, const Tensors& results) {
    for (auto& [key, value] : values.entries) {
      if (value.isTensor()) {
        plan_.tensor_names.push_back(key);
        tensors_.emplace_back(value.toTensor(), false);
      } else if (value.isList()) {
        plan_.size_names.push_back(key);
        sizes_.push_back(value.toSymIntVector());
      } else {
        plan_.constants.entries.emplace_back(key, std::move(value));
      }
    }
    for (const Tensor& result : results) {
      versions_.emplace_back(torch::autograd::impl::version_counter(result), result._version());
    }
  }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const bool is_last_reader = !torch::autograd::get_current_graph_task_keep_graph() &&
                                !c10::GradMode::is_enabled() &&
                                !c10::impl::TorchDispatchModeTLS::any_modes_set();
    return current_plan().run(std::move(grads), unpacked(), sizes_, is_last_reader);
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (SavedVariable& tensor : tensors_) tensor.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    const BackwardPlan plan = current_plan();
    args.collect(op_);
    args.collect(plan.results_have_changed);
    for (const std::string_view name : plan.inputs) {
      args.collect(std::string(name));
      args.collect(plan.wanted(name));
    }
    for (const auto& [key, value] : plan.constants.entries) args.collect(c10::str(key, '=', value));
    args.collect(tensors_, false);
    args.collect(sizes_);
  }

  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& saved) override {
    using compiled::IValuePacker;
    saved.before(tensors_);
    saved.before(sizes_);
    compiled::PackedArgs packed;
    packed.pack(unpacked());
    packed.pack(sizes_);
    const auto backward = [plan = current_plan()](const Tensors& grads,
                                                  const std::vector<IValue>& values) {
      compiled::PackedArgs packed(values);
      const auto tensors = packed.unpack<Tensors>();
      return plan.run(grads, tensors, packed.unpack<std::vector<Sizes>>(), false);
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
    saved.after(sizes_);
    return gradients;
  }

 private:
  BackwardPlan current_plan() const {
    BackwardPlan plan = plan_;
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      if (task_should_compute_output(i)) plan.wanted.names.push_back(plan.inputs[i]);
    }
    for (const auto& [counter, version] : versions_) {
      plan.results_have_changed |= counter.current_version() != version;
    }
    return plan;
  }

  Tensors unpacked() const {
    Tensors tensors;
    for (const SavedVariable& tensor : tensors_) tensors.push_back(tensor.unpack());
    return tensors;
  }

  const std::string& op_;
  BackwardPlan plan_;
  std::vector<SavedVariable> tensors_;
  std::vector<Sizes> sizes_;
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
    Tensors inputs;
    for (size_t i = 0; i < schema.size(); ++i) {
      if (!given[i].isTensor() || !has_derivative(given[i].toTensor())) continue;
      TORCH_CHECK_NOT_IMPLEMENTED(!given[i].toTensor()._fw_grad(0).defined(), "fulmen.",
                                  rule_.public_name, " has no forward-mode derivative");
      wanted.names.push_back(schema[i].name());
      inputs.push_back(given[i].toTensor());
    }
    Values arguments;
    for (size_t i = 0; i < schema.size() && !inputs.empty(); ++i) {
      arguments.entries.emplace_back(schema[i].name(), given[i]);
    }
    {
      const at::AutoDispatchBelowAutograd below;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (inputs.empty()) return;

    Tensors results;
    for (const IValue& result : torch::jit::last(*stack, op.schema().returns().size())) {
      results.push_back(result.toTensor());
    }
    using NodePointer = decltype(torch::autograd::Edge::function);
    const auto node =
        make_node<RuleNode>(static_cast<const NodePointer*>(nullptr), rule_, op.schema().name(),
                            Names(wanted.names.begin(), wanted.names.end()));
    node->set_next_edges(torch::autograd::collect_next_edges(inputs));
    Values saved = rule_.save(std::move(arguments), results, wanted);
    results.resize(std::min(results.size(), rule_.differentiable_results));
    node->save(std::move(saved), results);
    torch::autograd::set_history(results, node);
  }

 private:
  Rule rule_;
};

}  // namespace

void add_rule(torch::Library& library, const std::string& op, Rule rule) {
  library.impl(op.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                               std::make_unique<AutogradKernel>(std::move(rule))));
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
