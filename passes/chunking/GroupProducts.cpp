#include "passes/chunking/GroupProducts.h"

#include "ir/Editing.h"
#include "ir/ops/Experts.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {

using namespace ir;

llvm::ArrayRef<Operand> ProductWriter::boundsFor(const Node &product, int64_t expertsPerPart) {
  const Operand &ends = product.operands[2]; // It has its version, so a write to the ends is seen.
  for (const Read &read : llvm::reverse(reads))
    if (read.ends == ends && read.expertsPerPart == expertsPerPart)
      return read.bounds;

  Read &read = reads.emplace_back(Read{ends, expertsPerPart});
  Node call = callLike(product, kReadBounds.str(), {operandAt(0), integer(expertsPerPart)});
  call.operands = {ends};
  for (int64_t first = 0; first < ends.sizes[0]; first += expertsPerPart) {
    Operand &made =
        call.operands.emplace_back(flatView(graph.addBuffer({{}, Role::HostValue}), Access::Define,
                                            DType::I32, std::min(expertsPerPart, ends.sizes[0] - first) + 1));
    made.result = static_cast<int32_t>(read.bounds.size());
    read.bounds.push_back(asArgument(made));
  }
  graph.append(std::move(call));
  return read.bounds;
}

void ProductWriter::append(const Node &product, int64_t expertsPerPart, size_t part, const Operand &right,
                           const Operand &out) {
  const int64_t groups = product.operands[2].sizes[0];
  Node call = callLike(product, kMultiplyGroups.str(),
                       {operandAt(0), operandAt(1), operandAt(2), integer(groups), operandAt(3)});
  call.operands = {product.operands[0], right, boundsFor(product, expertsPerPart)[part], out};
  graph.append(std::move(call));
}

bool multipliesGroupByGroup(const Node &call) { return call.syncs && isGroupedProduct(call); }

void groupProducts(Graph &graph) {
  ProductWriter writer(graph);
  for (Node &call : std::exchange(graph.nodes, {})) {
    if (multipliesGroupByGroup(call))
      writer.append(call, call.operands[2].sizes[0], 0, call.operands[1],
                    asArgument(call.operands[3], Access::Define));
    else
      graph.nodes.push_back(std::move(call));
  }
  dropUnusedBuffers(graph);
  numberVersions(graph);
}

} // namespace memopt::passes
