/// \file
/// Runs each intercepted call at once, with its tensors paged through the arena.
#pragma once

#include "engine/paged/Recipes.h"
#include "frontend/Interceptor.h"

namespace memopt::engine {

class PagedRun final : public frontend::Interceptor {
public:
  PagedRun(runtime::Pager &pager, c10::Device device, bool exact, Recipes recipes)
      : Interceptor(device, exact), pager(pager), recipes(std::move(recipes)) {}

  /// `order` must stay until the next step begins.
  void beginStep(runtime::AccessOrder &order);

  /// Only before the step's first call, when no lane uses the spill pool.
  at::Tensor addConstant(const at::Tensor &value) override {
    return addHostTensor(value, ir::Role::Constant);
  }
  /// The same for a batch. Inputs that overlap go on doing so.
  runtime::Stack addInputs(const runtime::Stack &inputs);

  /// A key for the next call named `what` in the present module, which is the same in every step.
  runtime::AccessOrder::Key nextKey(llvm::StringRef what);

  /// A host copy of a paged tensor. Waits for the device.
  at::Tensor read(const at::Tensor &tensor);

  at::Tensor valueOf(const at::Tensor &tensor) override;

  /// Hears of each write to a page of state, before it happens.
  std::function<void(runtime::Page &, const at::Tensor &written)> beforeStateWrite;
  /// The same for a tensor that is not paged. May be empty.
  std::function<void(const at::Tensor &written)> beforeOutsideWrite;

  /// A call that has just run, while its arguments are still alive.
  struct Finished {
    std::string op, module;
    ir::Phase phase;
    llvm::ArrayRef<at::Tensor> tensors; ///< Its results and arguments.
    runtime::Pager::Statistics statistics;
  };
  std::function<void(const Finished &)> afterCall; ///< May be empty.

  /// Blames `op`, which has just run, if the pager's largest call has grown.
  void noteSize(const std::string &op);

  /// The call that has needed the most memory so far, and its module.
  std::string largestOp, largestModule;

private:
  void dispatch(const c10::OperatorHandle &op, runtime::Stack &stack) override;
  [[noreturn]] void refuseRawPointer(const std::string &cause) const override;
  runtime::Stack addInputStorages(const runtime::Stack &inputs);
  at::Tensor addHostTensor(const at::Tensor &value, ir::Role role);
  void runPaged(const c10::OperatorHandle &op, runtime::Stack &stack);

  runtime::Pager &pager;
  Recipes recipes;
  std::unordered_map<runtime::AccessOrder::Key, int> occurrences;
  Bytes largestCall;
};

} // namespace memopt::engine
