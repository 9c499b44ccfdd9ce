/// \file
/// A model as capture sees it: its tensors, and a way to run it on stand-ins for them.
#pragma once

#include "frontend/Recorder.h"

namespace torch::jit {
struct Module;
} // namespace torch::jit

namespace memopt::frontend {

struct SourceTensor {
  std::vector<std::string> names; ///< Several if it is tied.
  at::Tensor value;
  bool isParameter = false;
};

class Source {
public:
  virtual ~Source() = default;

  /// Each distinct view of a storage, once. A module's source gives them away, so that they can be freed.
  virtual std::vector<SourceTensor> takeTensors() = 0;

  /// Calls `work` with a function that runs the model on `standIns`, one for each of its tensors, and with
  /// the tensors that autograd then sees as the leaves.
  using Forward = llvm::function_ref<c10::IValue(const runtime::Stack &)>;
  using Work = llvm::function_ref<void(Forward, const std::vector<at::Tensor> &)>;
  virtual void with(Recorder &recorder, const std::vector<at::Tensor> &standIns, Work work) = 0;

  /// A plain module that holds `values`, one for each of the model's tensors.
  virtual torch::jit::Module rebuild(const std::vector<at::Tensor> &values) const = 0;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Leaves `module` unchanged, and keeps none of its tensors once they are taken.
std::unique_ptr<Source> makeScriptSource(const torch::jit::Module &module);

/// `tensors` are those that `function` closes over. They hold stand-ins while it is captured.
std::unique_ptr<Source> makeCallableSource(std::function<c10::IValue(const runtime::Stack &)> function,
                                           const NamedTensors &tensors);

/// Gathers a model's tensors, and finds the ties among them.
class TensorTable {
public:
  /// Returns the tensor's place in `tensors`.
  size_t add(const std::string &name, const at::Tensor &value, bool isParameter);

  std::vector<SourceTensor> tensors;

private:
  std::unordered_multimap<const c10::StorageImpl *, size_t> byStorage;
};

} // namespace memopt::frontend
