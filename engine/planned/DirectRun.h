/// \file
/// Runs a model's own code on its resident weights, with no recording and no plan. That is for decoding,
/// where recording a token takes several times as long as computing it.
#pragma once

#include "engine/ModelContext.h"

#include <llvm/ADT/DenseMap.h>

namespace memopt::engine {

/// Lasts for as long as the store stays as it is. It sees only the calls on working copies and quantized
/// weights. All others go straight to their kernels.
class DirectRun final : public frontend::Interceptor {
public:
  /// The store must be settled. Null if the device cannot reach one of the model's tensors, as on the disk.
  static std::unique_ptr<DirectRun> start(ModelContext &model);

  DirectRun(ModelContext &model, llvm::ArrayRef<std::byte *> addresses);
  DirectRun(const DirectRun &) = delete;
  DirectRun &operator=(const DirectRun &) = delete;
  ~DirectRun() override;

  /// `written` gets the new value of each of the model's tensors that `work` has changed. After such a call,
  /// or one that throws, no other may follow.
  void call(llvm::function_ref<void()> work, frontend::NamedTensors &written);

  /// See `running::endDirectCall`.
  bool endCall(llvm::ArrayRef<at::Tensor> caches, llvm::ArrayRef<at::Tensor> others);

  at::Tensor addConstant(const at::Tensor &value) override { return value.to(device()); }
  at::Tensor valueOf(const at::Tensor &tensor) override { return workingCopies.materialize(tensor).cpu(); }
  void track(const at::Tensor &tensor) override;

  std::set<std::string> residentChunks;
  const Bytes residentsEnd;

private:
  [[noreturn]] void refuseRawPointer(const std::string &cause) const override;
  void dispatch(const c10::OperatorHandle &op, runtime::Stack &stack) override;
  std::optional<size_t> stateBehind(const at::Tensor &tensor) const;
  void findWrites(frontend::NamedTensors &written);

  ModelContext &model;
  std::vector<at::Tensor> stored, shown,
      leaves; ///< The model's own tensors, the last, have the second's data.
  std::vector<int64_t> versions;
  llvm::DenseMap<const c10::StorageImpl *, size_t> places;
  std::vector<at::Tensor> aliases; ///< Of the model's tensors, with version counters of their own.
  std::unique_ptr<frontend::Binding> binding;
  std::unique_ptr<runtime::AllocationScope> allocating;
};

} // namespace memopt::engine
