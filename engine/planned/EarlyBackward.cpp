#include "engine/planned/EarlyBackward.h"

#include "runtime/Tensors.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::engine {
namespace {

/// A miss is forgiven after this many backward passes. A loop that has more than a few open is left alone.
constexpr int kPassesPerMiss = 32, kMostDebt = 3 * kPassesPerMiss;

bool areEqual(const Controls &a, const Controls &b) {
  return a.lossScale == b.lossScale && a.clip == b.clip && a.firstBatch == b.firstBatch &&
         a.skipNonFinite == b.skipNonFinite;
}

bool canStartEarly(const compiler::Plan &plan) {
  const frontend::Captured &captured = plan.compiled.captured;
  return plan.isRepeatable && captured.seeds.size() == 1 && captured.backwardInputs.empty() &&
         captured.backwardOutputs.empty() && !captured.backwardMayDiffer && !plan.compiled.guessesBackward &&
         llvm::none_of(captured.inputGradients, [](const auto &port) { return port.has_value(); });
}

} // namespace

std::optional<runtime::Executor::Outside> EarlyBackward::guess(const compiler::Plan &plan,
                                                               const Controls &controls) const {
  if (!hasRepeated || debt > kMostDebt || !areEqual(controls, lastControls) || !canStartEarly(plan))
    return std::nullopt;
  const frontend::Port &seed = plan.compiled.captured.seeds.front();
  if (ir::elementCount(seed.view) != 1 || runtime::scalarType(seed.view.dtype) != onDevice.scalar_type())
    return std::nullopt;
  return runtime::Executor::Outside{{seed.buffer, static_cast<std::byte *>(onDevice.mutable_data_ptr())}};
}

bool EarlyBackward::confirm(const at::Tensor &gradient, const Controls &controls, bool isInUse) {
  debt = std::max(debt - 1, 0);
  hasRepeated &= areEqual(controls, lastControls);
  if (!isInUse && (hasRepeated || debt > kMostDebt || gradient.numel() != 1))
    return false;
  const runtime::PlainDispatch plain;
  const at::Tensor value = gradient.to(c10::kCPU, /*non_blocking=*/false, /*copy=*/true);
  if (onHost.defined() && value.scalar_type() == onHost.scalar_type() &&
      runtime::haveSameBytes(value, onHost) && areEqual(controls, lastControls)) {
    hasRepeated = true;
    return true;
  }
  if (onHost.defined())
    noteWaste();
  retired = std::exchange(onDevice, gradient.clone());
  onHost = value;
  lastControls = controls;
  return false;
}

void EarlyBackward::noteWaste() {
  hasRepeated = false;
  debt += kPassesPerMiss;
}

} // namespace memopt::engine
