#include "api/Plugin.h"

#include "api/Impl.h"
#include "engine/AutogradNode.h"
#include "engine/Fork.h"
#include "engine/state/WriteBack.h"
#include "frontend/files/PluginForm.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/COW.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/custom_class.h>

#include <atomic>
#include <mutex>

namespace memopt::api {
namespace {

constexpr int64_t kPluginVersion = 1;

/// LibTorch's error for a class that it does not know gives the name, and nothing else can speak then.
constexpr const char *kClassName = "import_memopt_or_load_libmemopt_before_loading_this_file";

/// Tells whether a module's attributes have been replaced or written to.
class StateStamp {
public:
  StateStamp() = default;
  /// With `watch`, even a write that autograd does not see, as through `.data`, shows in a later stamp.
  StateStamp(const torch::jit::Module &module, bool watch) : watch(watch) {
    for (const torch::jit::NameValue &attribute : module.named_attributes())
      if (attribute.name != "training" && !attribute.name.ends_with(".training"))
        add(attribute.value);
  }

  bool operator==(const StateStamp &other) const { return marks == other.marks && text == other.text; }

private:
  void add(const c10::IValue &value) {
    if (value.isTensor()) {
      if (value.toTensor().defined())
        addTensor(value.toTensor());
    } else if (value.isList()) {
      addAll(value.toListRef());
    } else if (value.isTuple()) {
      addAll(value.toTupleRef().elements());
    } else if (value.isGenericDict()) {
      for (const auto &entry : value.toGenericDict())
        addAll({entry.key(), entry.value()});
    } else if (!value.isObject()) {
      text += c10::str(value);
    } else if (!value.isModule() && !value.isCustomClass()) {
      addAll(value.toObjectRef().slots());
    }
    text += '\0';
  }

  void addAll(c10::ArrayRef<c10::IValue> values) {
    for (const c10::IValue &value : values)
      add(value);
  }

  void addTensor(const at::Tensor &tensor) {
    // A weak reference keeps the storage's address from being used again, but not its data.
    storages.push_back(tensor.storage().getWeakStorageImpl());
    c10::StorageImpl &storage = *tensor.storage().unsafeGetStorageImpl();
    // This makes the storage copy-on-write, which the next write undoes. The clone is gone by then, so
    // nothing is copied.
    if (watch)
      c10::impl::cow::lazy_clone_storage(storage);
    marks.emplace_back(&storage, tensor.is_inference() ? 0 : tensor._version(),
                       c10::impl::cow::is_cow_data_ptr(storage.data_ptr()));
  }

  bool watch = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  std::vector<std::tuple<const c10::StorageImpl *, int64_t, bool>> marks;
  std::string text; ///< Of all that is no tensor.
};

/// Eager code would pass a gradient through the module to `inputs`. Without this, it would be dropped in
/// silence.
c10::IValue refusingBackward(const c10::IValue &result, const std::vector<at::Tensor> &inputs) {
  if (llvm::none_of(inputs, [](const at::Tensor &input) { return input.defined() && input.requires_grad(); }))
    return result;
  std::vector<bool> differentiable;
  for (const at::Tensor &tensor : runtime::tensorsIn(result))
    differentiable.push_back(tensor.defined() && (tensor.is_floating_point() || tensor.is_complex()));
  return engine::attachBackward(
      result, differentiable, inputs, [](const std::vector<at::Tensor> &) -> std::vector<at::Tensor> {
        throw Error("backward has reached a module that is planned for inference\n"
                    "hint: call it under no_grad, or use memopt.optimize to train through it");
      });
}

class Runner final : public torch::CustomClassHolder {
public:
  explicit Runner(std::string plan) : plan(std::move(plan)) {}

  c10::IValue run(const c10::IValue &self, const c10::IValue &arguments) {
    const Inputs inputs = arguments.toTupleRef().elements().vec();
    const c10::IValue result = evaluate(self.toModule(), inputs);
    return c10::GradMode::is_enabled() ? refusingBackward(result, runtime::tensorsIn(inputs)) : result;
  }

  c10::Dict<std::string, int64_t> report() {
    const std::unique_lock lock = takeTurn();
    const Report figures = model ? model->report() : Report{};
    c10::Dict<std::string, int64_t> named;
    named.insert("budget_bytes", storedOptions(plan).budget.value_or(0));
    named.insert("peak_bytes", figures.peakBytes);
    named.insert("resident_bytes", figures.residentBytes);
    named.insert("used_stored_plan", figures.usedStoredPlan);
    return named;
  }

  const std::string plan;

private:
  /// A thread of the parent process may have held the mutex during a fork, so the owner is checked first.
  std::unique_lock<std::mutex> takeTurn() {
    if (owner != 0)
      engine::refuseInherited(owner);
    return std::unique_lock(mutex);
  }

  c10::IValue evaluate(const torch::jit::Module &module, const Inputs &inputs) {
    pid_t nobody = 0;
    owner.compare_exchange_strong(nobody, engine::claimForThisProcess());
    const std::unique_lock lock = takeTurn();
    const c10::InferenceMode ordinaryTensors(false);
    const c10::AutoGradMode noGradients(false);
    if (!model || StateStamp(module, /*watch=*/false) != stamp)
      start(module, inputs);
    const c10::IValue result = model->forward(inputs);
    if (engine::writeBack(*session, module))
      stamp = StateStamp(module, /*watch=*/true);
    const std::vector<at::Tensor> given = runtime::tensorsIn(inputs);
    if (given.empty() || !given.front().defined())
      return result;
    return runtime::mapTensors(result, [&](const at::Tensor &tensor) {
      return tensor.defined() ? tensor.to(given.front().device()) : tensor;
    });
  }

  void start(const torch::jit::Module &module, const Inputs &example) {
    model.reset(); // First, or there would be two arenas.
    const torch::jit::Module unwrapped = frontend::withoutRunner(module);
    // The plan is for evaluation mode. The model copies the flags, so the caller's can be put back.
    std::vector<torch::jit::Module> switched;
    const auto restore = llvm::make_scope_exit([&] {
      for (torch::jit::Module &part : switched)
        part.setattr("training", true);
    });
    for (const torch::jit::Module &part : unwrapped.modules())
      if (part.hasattr("training") && part.is_training())
        switched.emplace_back(part).setattr("training", false);
    Options options = storedOptions(plan);
    options.plan = plan;
    std::unique_ptr<Model::Impl> made = guarded([&] {
      return std::make_unique<Model::Impl>(frontend::makeScriptSource(unwrapped), example, options);
    });
    session = made.get();
    model.emplace(std::move(made));
    stamp = StateStamp(module, /*watch=*/true);
  }

  std::atomic<pid_t> owner = 0; ///< The first process to run the module.
  std::mutex mutex;
  std::optional<Model> model;
  engine::Session *session = nullptr; ///< That of `model`.
  StateStamp stamp;
};

using RunnerPtr = c10::intrusive_ptr<Runner>;
using Stored = std::tuple<int64_t, std::string>;

Stored store(const RunnerPtr &runner) { return {kPluginVersion, runner->plan}; }

RunnerPtr restore(Stored stored) {
  if (std::get<0>(stored) != kPluginVersion)
    throw Failure("the module was planned by a newer version of mem-opt",
                  "update mem-opt, or run `mem-opt optimize --infer` on the original module again");
  return c10::make_intrusive<Runner>(std::move(std::get<1>(stored)));
}

const auto registration = torch::class_<Runner>("memopt", kClassName)
                              .def(frontend::kRunnerMethod, &Runner::run)
                              .def("report", &Runner::report)
                              .def_pickle([](const RunnerPtr &runner) { return store(runner); },
                                          [](Stored stored) { return restore(std::move(stored)); });

} // namespace

torch::jit::Module asPlugin(const torch::jit::Module &plain, const std::string &plan) {
  return frontend::withRunner(plain, c10::make_intrusive<Runner>(plan));
}

ModelFile fromPlugin(const torch::jit::Module &module) {
  const c10::IValue runner = frontend::runnerOf(module);
  return {frontend::withoutRunner(module), runner.isNone() ? "" : runner.toCustomClass<Runner>()->plan};
}

} // namespace memopt::api
