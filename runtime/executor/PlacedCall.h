/// \file
/// One call of a plan, bound to its addresses.
#pragma once

#include "runtime/Operators.h"
#include "runtime/device/Device.h"
#include "runtime/device/OverflowMemory.h"

#include <unordered_map>

namespace memopt::runtime {

/// The tensors of a plan's `HostValue` buffers, which kernels hand to one another.
using HostValues = std::unordered_map<ir::BufferId, at::Tensor>;

/// A LibTorch operator whose results and workspace land on their planned ranges.
class PlacedCall {
public:
  /// `addresses` has the start of each operand's buffer. `graph` and `node` must outlive the call.
  PlacedCall(const ir::Graph &graph, const ir::Node &node, std::vector<std::byte *> addresses,
             c10::Device device);

  /// What the kernel allocates beyond its ranges comes from `overflow`. Throws `Failure` if that is null, and
  /// if the kernel returns another shape.
  void run(HostValues &hostValues, OverflowMemory *overflow) const;

  /// Whether every run does the same to the device and nothing on the host.
  bool canBeRecorded() const { return !node->syncs && !usesHostValues; }

private:
  class Placement;

  Stack bind(const HostValues &hostValues) const;
  void placeResults(const Stack &results, HostValues &hostValues, Placement &placement) const;
  bool onHost(const ir::Operand &operand) const {
    return graph->buffers[operand.buffer].role == ir::Role::HostValue;
  }

  const ir::Graph *graph;
  const ir::Node *node;
  std::vector<std::byte *> addresses;
  c10::Device device;
  Operator op;
  bool usesHostValues = false;
  mutable bool hasRun = false;
  mutable std::optional<Stack> arguments; ///< Set from the second run on, if they are the same in every run.
  /// By operand, which of the kernel's allocations a result was last time. A library can change its mind.
  mutable llvm::SmallVector<int32_t, 8> requests;
  mutable int overflows = 0;
};

/// The optimizer kernel that a builtin call stands for. `addresses` is as for `PlacedCall`.
OptimizerWork placeBuiltin(const ir::Node &node, const std::vector<std::byte *> &addresses);

} // namespace memopt::runtime
