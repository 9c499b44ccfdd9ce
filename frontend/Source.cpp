#include "frontend/Source.h"

#include "frontend/Dispatch.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/core/ivalue.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/csrc/jit/api/module.h>

namespace memopt::frontend {
namespace {

class CallableSource final : public Source {
public:
  CallableSource(std::function<c10::IValue(const runtime::Stack &)> function,
                 const std::vector<SourceTensor> &given, StateHooks hooks)
      : function(std::move(function)), hooks(std::move(hooks)) {
    for (const auto &[names, tensor, isParameter, isEmbedding] : given) {
      const std::string &name = names.front();
      if (!tensor.defined() || !tensor.is_leaf())
        throw Failure("the tensor " + name + " is undefined, or computed from other tensors",
                      "pass the model's own parameters and buffers");
      if (tensor.is_meta())
        throw Failure("the tensor " + name + " has no data",
                      "load the model's weights first, or give it a placeholder");
      const size_t index = table.add(name, tensor, isParameter);
      if (!table.tensors[index].value.is_same(tensor))
        throw Failure(name + " and " + table.tensors[index].names.front() +
                          " are two tensors with one memory",
                      "tie them by using one tensor in both places");
    }
  }

  std::vector<SourceTensor> takeTensors() override {
    std::vector<SourceTensor> taken = table.tensors;
    for (SourceTensor &tensor : taken)
      tensor.value = tensor.value.detach().requires_grad_(tensor.value.requires_grad());
    return taken;
  }

  std::unique_ptr<Binding> bind(Interceptor &interceptor, std::vector<at::Tensor> standIns) override {
    return std::make_unique<Swap>(*this, interceptor, std::move(standIns));
  }

  bool runsInEveryCall() const override { return hooks.runsInEveryCall; }

  void setTraining(bool on) override {
    if (!on)
      throw Failure("a callable has no evaluation mode that mem-opt could switch to",
                    "pass the mode to the callable as an input");
  }

  std::string pickleAssignments() const override { return hooks.save ? hooks.save() : ""; }

  void restoreAssignments(const std::string &pickled) override {
    if (hooks.load)
      hooks.load(pickled);
  }

  torch::jit::Module rebuild(const std::vector<at::Tensor> &values) const override {
    const auto unit = std::make_shared<torch::jit::CompilationUnit>();
    const auto makeModule = [&] {
      torch::jit::Module module("__torch__.memopt.State", unit, /*shouldMangle=*/true);
      module.register_attribute("training", c10::BoolType::get(), true);
      return module;
    };
    torch::jit::Module root = makeModule();
    for (size_t index = 0; index < values.size(); ++index) {
      for (const std::string &name : table.tensors[index].names) {
        llvm::SmallVector<llvm::StringRef> path;
        llvm::StringRef(name).split(path, '.');
        torch::jit::Module owner = root;
        for (llvm::StringRef part : llvm::ArrayRef<llvm::StringRef>(path).drop_back()) {
          if (!owner.hasattr(part.str()))
            owner.register_module(part.str(), makeModule());
          owner = owner.attr(part.str()).toModule();
        }
        owner.register_parameter(path.back().str(), values[index], !values[index].requires_grad());
      }
    }
    return root;
  }

private:
  /// The function holds its own tensors, so they take the stand-ins' data for as long as it runs.
  class Swap final : public Binding {
  public:
    Swap(CallableSource &source, Interceptor &interceptor, std::vector<at::Tensor> standIns)
        : source(source), interceptor(interceptor), standIns(std::move(standIns)) {}

    Swap(const Swap &) = delete;
    Swap &operator=(const Swap &) = delete;
    ~Swap() override { giveBack(); }

    /// Real tensors stay in place for the next run.
    void run(Work work) override {
      const auto restore = llvm::make_scope_exit([this] {
        if (interceptor.seesAllCalls)
          giveBack();
      });
      for (size_t index = leaves.size(); index < standIns.size(); ++index) {
        const at::Tensor &leaf = leaves.emplace_back(source.table.tensors[index].value);
        originals.push_back(leaf.variable_data().set_requires_grad(leaf.requires_grad()));
        become(leaf, standIns[index]);
      }
      if (source.hooks.runsInEveryCall && interceptor.seesAllCalls) {
        KeptTensors &kept = interceptor.kept.emplace();
        for (const at::Tensor &leaf : leaves)
          kept.ignore(leaf);
      }
      const auto leave = [this] {
        if (source.hooks.leave)
          source.hooks.leave();
      };
      try {
        if (source.hooks.enter)
          source.hooks.enter(interceptor.phase == ir::Phase::Backward);
        interceptor.intercept([&] { work(source.function, leaves); });
      } catch (...) {
        leave();
        throw;
      }
      leave();
    }

  private:
    static void become(const at::Tensor &leaf, const at::Tensor &other) {
      const c10::impl::ExcludeDispatchKeyGuard unseen(kRecordKey); // Either may have that key itself.
      leaf.set_data(other);
      leaf.set_requires_grad(other.requires_grad());
    }

    void giveBack() {
      for (const auto &[leaf, original] : llvm::zip(leaves, originals))
        become(leaf, original);
      leaves.clear();
      originals.clear();
    }

    CallableSource &source;
    Interceptor &interceptor;
    std::vector<at::Tensor> standIns, leaves, originals;
  };

  std::function<c10::IValue(const runtime::Stack &)> function;
  StateHooks hooks;
  TensorTable table;
};

} // namespace

size_t TensorTable::add(const std::string &name, const at::Tensor &value, bool isParameter) {
  const ir::Operand view = runtime::viewOf(value);
  const c10::StorageImpl *storage = value.storage().unsafeGetStorageImpl();
  for (const auto &[key, index] : llvm::make_range(byStorage.equal_range(storage))) {
    SourceTensor &known = tensors[index];
    if (runtime::viewOf(known.value) != view || known.value.requires_grad() != value.requires_grad())
      continue;
    known.names.push_back(name);
    names.insert(name);
    // A parameter's own name goes first, before that of a list that also holds it.
    if (isParameter && !std::exchange(known.isParameter, true))
      std::swap(known.names.front(), known.names.back());
    return index;
  }
  if (!names.insert(name).second)
    throw Failure("two tensors are named " + name, "give each its own name");
  byStorage.emplace(storage, tensors.size());
  tensors.push_back({{name}, value, isParameter});
  return tensors.size() - 1;
}

std::unique_ptr<Source> makeCallableSource(std::function<c10::IValue(const runtime::Stack &)> function,
                                           const NamedTensors &tensors) {
  std::vector<SourceTensor> described;
  for (const auto &[name, tensor] : tensors) {
    const bool isWeight =
        tensor.defined() && (tensor.requires_grad() || (tensor.is_floating_point() && tensor.dim() >= 2));
    described.push_back({{name}, tensor, isWeight});
  }
  return makeCallableSource(std::move(function), described, {});
}

std::unique_ptr<Source> makeCallableSource(std::function<c10::IValue(const runtime::Stack &)> function,
                                           const std::vector<SourceTensor> &tensors, StateHooks hooks) {
  return std::make_unique<CallableSource>(std::move(function), tensors, std::move(hooks));
}

} // namespace memopt::frontend
