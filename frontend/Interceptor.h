/// \file
/// Receives a thread's operator calls from the dispatcher, below autograd and autocast. Capture records them,
/// and paged mode runs them.
#pragma once

#include "frontend/KeptTensors.h"
#include "frontend/StorageLayouts.h"
#include "frontend/WorkingCopies.h"
#include "ir/Graph.h"
#include "runtime/Operators.h"

#include <deque>
#include <unordered_map>

namespace memopt::frontend {

class Interceptor {
public:
  Interceptor(c10::Device device, bool exact) : exact(exact), where(device) {}
  virtual ~Interceptor() = default;

  /// Runs `work` with this thread's calls intercepted, those of autograd included. Throws `Failure`.
  void intercept(llvm::function_ref<void()> work);

  /// The interceptor of this thread, if any.
  static Interceptor *current();

  /// The dispatcher's entry: replaces the arguments on `stack` with the results.
  virtual void handle(const c10::OperatorHandle &op, runtime::Stack &stack);

  /// Runs part of a rewrite, so that a `Failure` reaches `intercept` as it was thrown.
  void keepingFailures(llvm::function_ref<void()> work);

  /// A tensor on the device with the present value of a real one.
  virtual at::Tensor addConstant(const at::Tensor &value) = 0;

  /// A host tensor with the values of `tensor`, for code that reads them through a pointer. Throws
  /// `NotPlannable` in a capture, unless they follow from constants.
  virtual at::Tensor valueOf(const at::Tensor &tensor) = 0;

  /// The model's code has got hold of `tensor` with no operator, as through `.data`.
  virtual void track(const at::Tensor &tensor) {
    if (kept)
      kept->track(tensor);
  }

  /// Grows with each call that writes to the tensor's memory. A version counter misses writes to `.data`.
  int64_t writesTo(const at::Tensor &tensor) const;

  c10::Device device() const { return where; }

  /// Autograd's number for the first node that the last forward pass may have made.
  int64_t firstSequenceNumber() const { return firstSequence; }

  ir::Phase phase = ir::Phase::Forward;
  std::string module; ///< The path of the module that is running, or whose backward is.
  const bool exact;   ///< Make no rewrite that changes rounding.
  /// Otherwise the model runs on real tensors, and only the calls on those that have its dispatch key come
  /// here.
  bool seesAllCalls = true;
  WorkingCopies workingCopies;
  StorageLayouts layouts;
  std::optional<KeptTensors> kept;                    ///< Set if the model runs in every call.
  std::unordered_set<const c10::TensorImpl *> cached; ///< Results of this pass that count towards the budget.

protected:
  /// The model has asked for the address of a tensor's data. `cause` says so.
  [[noreturn]] virtual void refuseRawPointer(const std::string &cause) const = 0;

  virtual void dispatch(const c10::OperatorHandle &op, runtime::Stack &stack) = 0;

  /// Autograd's number for the present call, counted from the step's start; -1 if it has none.
  int64_t sequence = -1;

private:
  void locateCall();
  void countWrites(const c10::OperatorHandle &op, const runtime::Stack &stack);

  c10::Device where;
  std::deque<std::optional<std::string>> moduleOfSequence; ///< From the sequence number -1 on.
  std::unordered_map<const c10::StorageImpl *, int64_t> writeCounts;
  int64_t firstSequence = 0;
  bool inCall = false;             ///< A call is being handled, so any other is part of it.
  const void *outerNode = nullptr; ///< Of the caller's own backward pass, if this runs inside one.
  std::exception_ptr failure;      ///< Kept aside, because TorchScript rewraps exceptions.
};

} // namespace memopt::frontend
