/// \file
/// Receives a thread's operator calls from the dispatcher, below autograd and autocast. Capture records them,
/// and paged mode runs them.
#pragma once

#include "ir/Graph.h"
#include "runtime/Operators.h"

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
  void handle(const c10::OperatorHandle &op, runtime::Stack &stack);

  /// Runs part of a rewrite, so that a `Failure` reaches `intercept` as it was thrown.
  void keepingFailures(llvm::function_ref<void()> work);

  /// A tensor on the device with the present value of a real one.
  virtual at::Tensor addConstant(const at::Tensor &value) = 0;

  /// Grows with each call that writes to the tensor's memory. A version counter misses writes to `.data`.
  int64_t writesTo(const at::Tensor &tensor) const;

  c10::Device device() const { return where; }

  ir::Phase phase = ir::Phase::Forward;
  std::string module; ///< The path of the module that is running, or whose backward is.
  const bool exact;   ///< Make no rewrite that changes rounding.

protected:
  virtual void dispatch(const c10::OperatorHandle &op, runtime::Stack &stack) = 0;

  /// Autograd's number for the present call, counted from the step's start; -1 if it has none.
  int64_t sequence = -1;

private:
  void locateCall();
  void countWrites(const c10::OperatorHandle &op, const runtime::Stack &stack);

  c10::Device where;
  std::unordered_map<int64_t, std::string> moduleOfSequence;
  std::unordered_map<const c10::StorageImpl *, int64_t> writeCounts;
  int64_t firstSequence = 0;
  const void *outerNode = nullptr; ///< Of the caller's own backward pass, if this runs inside one.
  std::exception_ptr failure;      ///< Kept aside, because TorchScript rewraps exceptions.
};

/// What LibTorch says when a model reaches for the memory of a tensor that has none.
inline constexpr llvm::StringLiteral kNoDataMessage =
    "the model reads a tensor's memory outside any operator";

} // namespace memopt::frontend
