#include "runtime/Conditions.h"

namespace memopt::runtime {

std::vector<Parts> partsOf(const ir::Graph &plan) {
  std::vector<Parts> parts(plan.nodes.size(), kAllParts);
  std::vector<Parts> changedBy(plan.buffers.size());
  for (size_t index = 0; index < plan.nodes.size(); ++index) {
    const ir::Node &node = plan.nodes[index];
    if (node.kind == ir::NodeKind::Offload)
      parts[index] = std::exchange(changedBy[node.buffer], 0);
    if (node.kind != ir::NodeKind::Call)
      continue;
    const bool updates = node.op == ir::builtin::kUpdate || node.op == ir::builtin::kFinish;
    parts[index] = node.deferred ? kDeferredUpdate : updates ? kUpdate : kModel;
    for (const ir::Operand &operand : node.operands)
      if (operand.changes() && node.lane != Lane::Host)
        changedBy[operand.buffer] |= parts[index];
  }

  std::vector<Parts> neededBy(plan.buffers.size());
  for (size_t index = plan.nodes.size(); index-- > 0;) {
    const ir::Node &node = plan.nodes[index];
    if (node.kind == ir::NodeKind::Prefetch)
      parts[index] = std::exchange(neededBy[node.buffer], 0);
    else if (node.kind == ir::NodeKind::Offload)
      neededBy[node.buffer] |= parts[index];
    else if (node.kind == ir::NodeKind::Call && node.lane != Lane::Host)
      for (const ir::Operand &operand : node.operands)
        if (operand.needsData())
          neededBy[operand.buffer] |= parts[index];
  }
  return parts;
}

} // namespace memopt::runtime
