#include "ir/Graph.h"

#include <array>
#include <functional>
#include <numeric>

namespace memopt::ir {

Buffer Buffer::whole() const {
  Buffer all = *this;
  all.size = part ? part->wholeSize : size;
  if (resident)
    all.resident = *resident - offsetInWhole();
  all.part.reset();
  return all;
}

BufferId Graph::addBuffer(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return static_cast<BufferId>(buffers.size() - 1);
}

NodeId Graph::append(Node node) {
  node.id = nextId++;
  nodes.push_back(std::move(node));
  return nodes.back().id;
}

bool isCollective(const Node &node) {
  return node.op == builtin::kAllGather || node.op == builtin::kReduceScatter ||
         node.op == builtin::kReduceNorm;
}

int64_t elementSize(DType dtype) {
  // In the order of `DType`.
  static constexpr std::array kSizes{1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16, 2, 4, 8, 4, 1, 1, 1, 1, 1, 1};
  static_assert(kSizes.size() == static_cast<size_t>(DType::F4E2M1x2) + 1);
  return kSizes[static_cast<size_t>(dtype)];
}

bool isFloating(DType dtype) {
  return (dtype >= DType::F16 && dtype <= DType::F64) || dtype >= DType::F8E4M3;
}

bool isIntegral(DType dtype) { return dtype <= DType::I64 || (dtype >= DType::U16 && dtype <= DType::U64); }

int64_t elementCount(const Operand &operand) {
  return std::accumulate(operand.sizes.begin(), operand.sizes.end(), int64_t{1}, std::multiplies<>());
}

Operand flatView(BufferId buffer, Access access, DType dtype, int64_t count, int64_t offset) {
  return {
      .buffer = buffer, .access = access, .dtype = dtype, .sizes = {count}, .strides = {1}, .offset = offset};
}

Bytes traffic(const Node &node) {
  Bytes total;
  for (const Operand &operand : node.operands) {
    const int passes = int{operand.needsData()} + int{operand.changes()};
    total += Bytes{elementCount(operand) * elementSize(operand.dtype) * passes};
  }
  return total;
}

void numberVersions(Graph &graph) {
  std::vector<int32_t> current(graph.buffers.size());
  for (Node &node : graph.nodes) {
    for (Operand &operand : node.operands)
      operand.version = current[operand.buffer] + int{operand.changes()};
    for (const Operand &operand : node.operands)
      if (operand.changes())
        current[operand.buffer] = operand.version;
  }
}

void dropUnusedBuffers(Graph &graph) {
  const auto forEachUse = [&graph](auto &&visit) {
    for (Node &node : graph.nodes) {
      if (node.buffer >= 0)
        visit(node.buffer);
      for (Operand &operand : node.operands)
        visit(operand.buffer);
    }
    for (Buffer &buffer : graph.buffers)
      if (buffer.copyOf)
        visit(*buffer.copyOf);
  };
  std::vector<bool> used(graph.buffers.size());
  forEachUse([&](BufferId id) { used[id] = true; });

  std::vector<BufferId> renumbered(graph.buffers.size(), -1);
  std::vector<Buffer> kept;
  for (size_t id = 0; id < used.size(); ++id) {
    // A resident buffer holds its range even in a plan that never touches it, and a whole needs its parts.
    if (!used[id] && !graph.buffers[id].resident && !graph.buffers[id].part)
      continue;
    renumbered[id] = static_cast<BufferId>(kept.size());
    kept.push_back(std::move(graph.buffers[id]));
  }
  graph.buffers = std::move(kept);
  forEachUse([&](BufferId &id) { id = renumbered[id]; });
}

} // namespace memopt::ir
