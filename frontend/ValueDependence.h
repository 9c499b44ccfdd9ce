/// \file
/// What is known about how operators react to the values in their tensors. The profiler never sees the
/// model's values, so it must choose some that are safe and that cost no less than any others.
#pragma once

#include "ir/Graph.h"
#include "runtime/Operators.h"

namespace memopt::frontend {

enum class ValueDependence : uint8_t {
  None,
  Number, ///< The call hands a tensor's value to the host.
  Shape,  ///< Values decide the shape of a result.
  Memory, ///< Values decide, without a useful bound, how much the kernel allocates.
};

ValueDependence valueDependenceOf(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments);

bool isMask(const at::Tensor &index);

/// Whether `call` keeps a GPU's matrix units busy.
bool isProduct(const ir::Node &call);

/// Fills the memory of one of `call`'s operands with values that its kernel accepts, and that run no faster
/// than real ones.
void fillForTrial(const at::Tensor &values, const ir::Node &call);

/// Fills it with values of another sort, on which a kernel that depends on values should act differently.
void fillForSecondTrial(const at::Tensor &values);

/// Whether the trial values, and not the model, may be to blame if the kernel fails.
bool mayRejectTrialValues(const ir::Node &call);

/// The workspace that other values can need beyond what the trial values did.
Bytes workspaceMargin(const ir::Node &call);

} // namespace memopt::frontend
