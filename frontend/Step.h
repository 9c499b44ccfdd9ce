/// \file
/// Drives a model's forward and backward passes under an `Interceptor`.
#pragma once

#include "frontend/Source.h"

namespace memopt::frontend {

struct StepOptions {
  bool train = true;            ///< Run backward too. Otherwise gradient mode is off.
  std::optional<ir::DType> amp; ///< The type that autocast computes in.
  bool exact = false;
  /// Turns the model's result and the last `targets` inputs into the loss. By default that is the first
  /// result.
  std::function<at::Tensor(const c10::IValue &, const runtime::Stack &)> loss;
  size_t targets = 0;
};

/// The model's result or, if the options have a loss, that.
c10::IValue runForward(Interceptor &interceptor, Binding::Forward model, const runtime::Stack &inputs,
                       const StepOptions &options);

/// Throws `Failure` unless the first tensor of `result` can be trained on.
at::Tensor lossIn(const c10::IValue &result);

/// Runs backward from `seed`, a 0-dim tensor. Calls `collect` with the index and the gradient of each leaf as
/// soon as that is whole, laid out as the leaf is; autograd keeps none of them.
void runBackward(Interceptor &interceptor, const at::Tensor &loss, const at::Tensor &seed,
                 const std::vector<at::Tensor> &leaves,
                 llvm::function_ref<void(size_t, const at::Tensor &)> collect);

} // namespace memopt::frontend
