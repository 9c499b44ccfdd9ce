#include "engine/planned/EarlyBackward.h"

#include "runtime/Tensors.h"

#include <llvm/ADT/STLExtras.h>

#include <cstring>

namespace memopt::engine {
namespace {

/// A loop that has been this irregular is left alone.
constexpr int kMostMisses = 4;

bool areEqual(const Controls &a, const Controls &b) {
  return a.lossScale == b.lossScale && a.clip == b.clip && a.firstBatch == b.firstBatch &&
         a.skipNonFinite == b.skipNonFinite;
}

bool canStartEarly(const compiler::Plan &plan) {
  const frontend::Captured &captured = plan.compiled.captured;
  const ir::Graph &planned = plan.compiled.planned;
  const auto cannotBeRepeated = [&](const ir::Node &node) {
    return node.draw >= 0 ||
           (node.kind == ir::NodeKind::Offload && planned.buffers[node.buffer].role == ir::Role::Input);
  };
  return captured.seeds.size() == 1 && captured.backwardInputs.empty() && captured.backwardOutputs.empty() &&
         !captured.backwardMayDiffer && !plan.compiled.guessesBackward &&
         llvm::none_of(captured.inputGradients, [](const auto &port) { return port.has_value(); }) &&
         llvm::none_of(planned.nodes, cannotBeRepeated);
}

} // namespace

std::optional<runtime::Executor::Outside> EarlyBackward::guess(const compiler::Plan &plan,
                                                               const Controls &controls) const {
  if (repeats == 0 || misses >= kMostMisses || !areEqual(controls, lastControls) || !canStartEarly(plan))
    return std::nullopt;
  const frontend::Port &seed = plan.compiled.captured.seeds.front();
  if (ir::elementCount(seed.view) != 1 || runtime::scalarType(seed.view.dtype) != onDevice.scalar_type())
    return std::nullopt;
  return runtime::Executor::Outside{{seed.buffer, static_cast<std::byte *>(onDevice.mutable_data_ptr())}};
}

bool EarlyBackward::confirm(const at::Tensor &gradient, const Controls &controls, bool isInUse) {
  if (!isInUse && (repeats > 0 || misses >= kMostMisses || gradient.numel() != 1))
    return false;
  const runtime::PlainDispatch plain;
  const at::Tensor value = gradient.to(c10::kCPU, /*non_blocking=*/false, /*copy=*/true);
  if (onHost.defined() && value.scalar_type() == onHost.scalar_type() &&
      std::memcmp(value.const_data_ptr(), onHost.const_data_ptr(), value.nbytes()) == 0 &&
      areEqual(controls, lastControls)) {
    ++repeats;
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
  repeats = 0;
  ++misses;
}

} // namespace memopt::engine
