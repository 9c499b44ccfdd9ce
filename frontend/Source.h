/// \file
/// A model as capture sees it: its tensors, and a way to run it on stand-ins for them.
#pragma once

#include "frontend/Interceptor.h"

#include <unordered_set>

namespace torch::jit {
struct Module;
} // namespace torch::jit

namespace memopt::frontend {

struct SourceTensor {
  std::vector<std::string> names; ///< Several if it is tied.
  at::Tensor value;
  bool isParameter = false;
  bool isEmbedding = false; ///< It is known to be a table of rows to look up.
};

/// A new value that forward gave to an attribute of a module.
struct Assignment {
  std::string name;
  c10::IValue value;
};

/// A model with other tensors in place of its own.
class Binding {
public:
  using Forward = llvm::function_ref<c10::IValue(const runtime::Stack &)>;
  using Work = llvm::function_ref<void(Forward, const std::vector<at::Tensor> &leaves)>;

  virtual ~Binding() = default;

  /// Calls `work` under the interceptor, with a function that runs the model and with the model's tensors as
  /// autograd sees them. Only those that were bound with `requires_grad` have it.
  virtual void run(Work work) = 0;

  /// To be called last in `work`. Where forward replaced a buffer with a tensor like it, copies that into the
  /// buffer. Returns the other assignments, which are lost unless they are given to `Source::assign`.
  virtual std::vector<Assignment> finishAssignments() { return {}; }
};

class Source {
public:
  virtual ~Source() = default;

  /// Each distinct view of a storage, once. A module's source gives them away, so that they can be freed.
  virtual std::vector<SourceTensor> takeTensors() = 0;

  /// `standIns` has one tensor for each of the model's. The source and `interceptor` must outlive the result.
  virtual std::unique_ptr<Binding> bind(Interceptor &interceptor, std::vector<at::Tensor> standIns) = 0;

  /// Whether the model's code has to run in every call, because more than its inputs' layout may steer it.
  virtual bool runsInEveryCall() const { return false; }

  /// Whether the model's code could reach the random generator other than through a random operator.
  virtual bool mayUseGenerator() const { return true; }

  /// Sets attributes. Any tensors in the values are on the host.
  virtual void assign(const std::vector<Assignment> &) {}

  /// Every attribute that was ever assigned, as bytes for `restoreAssignments`; empty if there is none.
  virtual std::string pickleAssignments() const { return {}; }
  virtual void restoreAssignments(const std::string &) {}

  /// Sets `training` throughout a module. `mode` differs whenever one of those flags does.
  virtual void setTraining(bool) {}
  virtual std::string mode() const { return {}; }

  /// All attributes as they are now, to go back to. It keeps its identity until one of them changes.
  virtual c10::IValue attributes() const { return {}; }
  virtual void setAttributes(const c10::IValue &) {}

  /// A plain module that holds `values`, one for each of the model's tensors.
  virtual torch::jit::Module rebuild(const std::vector<at::Tensor> &values) const = 0;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Leaves `module` unchanged, and keeps none of its tensors once they are taken.
std::unique_ptr<Source> makeScriptSource(const torch::jit::Module &module);

/// `tensors` are those that `function` closes over. They hold stand-ins while it is captured.
std::unique_ptr<Source> makeCallableSource(std::function<c10::IValue(const runtime::Stack &)> function,
                                           const NamedTensors &tensors);

/// For a callable's state, apart from its tensors. Each may be empty.
struct StateHooks {
  std::function<std::string()> save; ///< For a checkpoint.
  std::function<void(const std::string &)> load;
  std::function<void()> leave; ///< These two end and begin `Binding::run`.
  std::function<void(bool backward)> enter;
  bool runsInEveryCall = false;
};

/// The same, for tensors whose roles are known. Each has one name, so a tied one comes several times.
std::unique_ptr<Source> makeCallableSource(std::function<c10::IValue(const runtime::Stack &)> function,
                                           const std::vector<SourceTensor> &tensors, StateHooks hooks);

/// Gathers a model's tensors, and finds the ties among them.
class TensorTable {
public:
  /// Returns the tensor's place in `tensors`.
  size_t add(const std::string &name, const at::Tensor &value, bool isParameter);

  std::vector<SourceTensor> tensors;

private:
  std::unordered_multimap<const c10::StorageImpl *, size_t> byStorage;
  std::unordered_set<std::string> names;
};

} // namespace memopt::frontend
