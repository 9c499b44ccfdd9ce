/// \file
/// Calls the LibTorch operator that an IR node names. The profiler and the executor both go through here,
/// so a kernel is run exactly as it was measured.
#pragma once

#include "ir/Graph.h"

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <llvm/ADT/STLFunctionalExtras.h>

namespace c10 {
class OperatorHandle;
} // namespace c10

namespace memopt::runtime {

using Stack = std::vector<c10::IValue>;

/// The IR's name for an operator: "aten.add.Tensor".
std::string nameOf(const c10::OperatorHandle &op);

class Operator {
public:
  /// Throws `Failure` if LibTorch has no such operator.
  explicit Operator(const std::string &name);

  const c10::FunctionSchema &schema() const;

  /// The arguments of `node`, with `tensorFor` giving the tensor for each operand's index.
  Stack bind(const ir::Node &node, c10::Device device,
             llvm::function_ref<at::Tensor(size_t)> tensorFor) const;

  /// Replaces the arguments with the results. Runs below autograd, autocast and capture, with the gradient
  /// mode and the backend flags of `node`.
  void call(Stack &stack, const ir::Node &node) const;

private:
  std::shared_ptr<const c10::OperatorHandle> handle;
};

/// The state of a device's default generator.
at::Tensor randomState(c10::Device device);
void setRandomState(c10::Device device, const at::Tensor &state);

/// While one lives, this thread's calls go straight to their kernels.
class PlainDispatch {
public:
  PlainDispatch();

private:
  c10::impl::ForceDispatchKeyGuard keys;
};

} // namespace memopt::runtime
