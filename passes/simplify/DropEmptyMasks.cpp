#include "ir/Editing.h"
#include "ir/IndexLimits.h"
#include "passes/simplify/Simplify.h"

#include <llvm/ADT/DenseSet.h>

namespace memopt::passes {
namespace {

using namespace ir;

/// What is known of every element of a buffer.
struct Values {
  IndexLimit limit;
  bool areFalse = false;
};

Values valuesOf(const Graph &graph, const Node &call, const Operand &result,
                const std::vector<Values> &known) {
  const auto limitOf = [&](const Operand &view) {
    return view.dtype == DType::I64 ? known[view.buffer].limit : std::nullopt;
  };
  const IndexLimit limit = limitOf(call.operands.front());
  // Any larger bound would do for this shape. But a template, which serves other shapes, only keeps to what
  // has been equal.
  return {.limit = indexLimit(graph, call, result, limitOf),
          .areFalse = (call.op == "aten.ge.Scalar" || call.op == "aten.eq.Scalar") && limit &&
                      integerArgument(call, 1) == limit && coversBuffer(graph, result)};
}

bool fillsNothing(const Node &call, const std::vector<Values> &known) {
  return (call.op == "aten.masked_fill_.Scalar" || call.op == "aten.masked_fill.Scalar") &&
         call.arguments.at(0).kind == Argument::Kind::Operand &&
         call.arguments.at(1).kind == Argument::Kind::Operand &&
         known[call.operands[call.arguments[1].integer].buffer].areFalse;
}

/// `elide-copies` then removes it. One of the forward pass stays: it fuses, and tiling may start from it.
void turnIntoCopy(Node &fill) {
  const Operand source = fill.operands.front(), *result = soleResult(fill);
  if (fill.phase == Phase::Forward || !result || result->sizes != source.sizes || !isRowMajor(*result))
    return;
  fill.operands = {source, *result};
  fill.op = "aten.clone";
  fill.arguments = {operandAt(0), integer(kContiguousFormat)};
  markUnmeasured(fill);
}

} // namespace

void dropEmptyMasks(Graph &graph) {
  std::vector<Values> known(graph.buffers.size());
  llvm::DenseSet<NodeId> dropped;
  for (Node &call : graph.nodes) {
    if (fillsNothing(call, known)) {
      if (call.operands.front().changes())
        dropped.insert(call.id);
      else
        turnIntoCopy(call);
    }
    for (const Operand &view : call.operands)
      if (view.changes())
        known[view.buffer] = valuesOf(graph, call, view, known);
  }
  std::erase_if(graph.nodes, [&](const Node &call) { return dropped.contains(call.id); });
  eliminateDeadCode(graph);
}

} // namespace memopt::passes
