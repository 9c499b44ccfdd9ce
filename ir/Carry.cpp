#include "ir/Carry.h"

#include <algorithm>

namespace memopt::ir {

std::vector<Carried> findCarried(const Graph &plan) {
  const auto usesArena = [](const Node &node) {
    return node.kind == NodeKind::Call && node.lane != Lane::Host;
  };
  const auto first = std::ranges::find_if(plan.nodes, usesArena);
  const auto end = std::find_if(plan.nodes.rbegin(), plan.nodes.rend(), usesArena).base();
  struct Facts {
    std::optional<Bytes> firstOffset, lastOffset;
    NodeId fetch = -1, free = -1;
    bool changes = false;
  };
  std::vector<Facts> facts(plan.buffers.size());
  for (auto node = plan.nodes.begin(); node != plan.nodes.end(); ++node) {
    for (const Operand &operand : node->operands)
      facts[operand.buffer].changes |= operand.changes();
    if (node->buffer < 0)
      continue;
    Facts &known = facts[node->buffer];
    if (node->kind == NodeKind::Alloc) {
      known.lastOffset = node->offset;
      known.firstOffset = known.firstOffset ? known.firstOffset : node->offset;
    } else if (node->kind == NodeKind::Prefetch && node < first && known.fetch < 0) {
      known.fetch = node->id;
    } else if (node->kind == NodeKind::Free && node >= end) {
      known.free = node->id;
    }
    // A plan that was written by hand may use a range several times before its first call or after its last.
    if ((node->kind == NodeKind::Free && node < first) || (node->kind == NodeKind::Alloc && node >= end))
      return {};
  }
  std::vector<Carried> carried;
  for (BufferId id = 0; id < std::ssize(facts); ++id)
    if (const Facts &known = facts[id]; plan.buffers[id].role == Role::Parameter && !plan.buffers[id].part &&
                                        !known.changes && known.fetch >= 0 && known.free >= 0 &&
                                        known.firstOffset && known.firstOffset == known.lastOffset)
      carried.push_back({id, *known.firstOffset, known.fetch, known.free});
  return carried;
}

CarryOffsets carryOffsetsOf(const Graph &plan) {
  CarryOffsets offsets;
  for (const Carried &weight : findCarried(plan))
    offsets[plan.buffers[weight.buffer].name] = weight.offset;
  return offsets;
}

} // namespace memopt::ir
