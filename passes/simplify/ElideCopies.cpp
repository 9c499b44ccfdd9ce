#include "ir/Editing.h"
#include "passes/simplify/Simplify.h"

#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;
using Kind = Argument::Kind;

/// The result of a call that reads just its first argument.
const Operand *unaryResult(const Node &call) {
  const Operand *result = soleResult(call);
  const bool isUnary = result && call.operands.size() > 1 && result == &call.operands[1] &&
                       !call.arguments.empty() && call.arguments.front().kind == Kind::Operand;
  return isUnary && result->sizes == call.operands.front().sizes ? result : nullptr;
}

bool copiesValues(const Node &call) {
  const Operand *result = unaryResult(call);
  if (!result || result->dtype != call.operands.front().dtype)
    return false;
  if (opInfo(call.op).has(kCopiesForOne))
    return call.arguments.size() == 2 && numberOf(call.arguments[1]) == 1 && isFloating(result->dtype);
  return opInfo(call.op).has(kCopies);
}

/// Element i of the call's result comes from element i of its operand's buffer, which is final by then.
bool mapsWholeBuffer(const Graph &graph, const std::vector<Users> &users, size_t position) {
  const Node &call = graph.nodes[position];
  const Operand &source = call.operands[0], &result = call.operands[1];
  const auto &writers = users[source.buffer].writers;
  return isTransient(graph.buffers[source.buffer]) && isTransient(graph.buffers[result.buffer]) &&
         sameLayout(source, result) && coversBuffer(graph, source) && coversBuffer(graph, result) &&
         !writers.empty() && writers.back() < position && users[result.buffer].writers.front() == position;
}

/// A copy that is changed later can use its source's buffer only if no later call or replay needs the source.
bool canShare(const Graph &graph, const std::vector<Users> &users, size_t position) {
  const Node &call = graph.nodes[position];
  if (!mapsWholeBuffer(graph, users, position))
    return false;
  const Users &source = users[call.operands[0].buffer];
  return users[call.operands[1].buffer].writers.size() == 1 ||
         (source.all.back() == position && graph.nodes[source.all.front()].phase == Phase::Backward);
}

/// Has a cast of a tensor that was widened from 16 bits read the 16-bit tensor instead.
void skipWidening(Graph &graph, std::vector<Users> &users, size_t position) {
  Node &call = graph.nodes[position];
  if (call.op != "aten._to_copy" || !unaryResult(call) || call.arguments.size() < 2)
    return;
  Operand &wide = call.operands.front();
  if (users[wide.buffer].writers.size() != 1 || wide.dtype != DType::F32)
    return;
  const size_t earlier = users[wide.buffer].writers.front();
  const Node &widening = graph.nodes[earlier];
  if (earlier >= position || widening.op != "aten._to_copy" || widening.phase != call.phase ||
      !unaryResult(widening) || !is16Bit(widening.operands[0].dtype) ||
      widening.operands[1].dtype != DType::F32 || widening.operands[1].buffer != wide.buffer ||
      !mapsWholeBuffer(graph, users, earlier))
    return;
  const BufferId narrow = widening.operands[0].buffer;
  wide.buffer = narrow;
  wide.dtype = widening.operands[0].dtype;
  call.arguments[1] = dtypeArgument(call.operands[1].dtype);
  users[narrow].all.insert(llvm::upper_bound(users[narrow].all, position), position);
  markUnmeasured(call);
}

/// A cache of keys and values starts empty, and ATen's kernel for joining is slow and cannot be fused.
void cloneInsteadOfJoining(Node &call) {
  const Operand *result = call.op == "aten.cat" ? soleResult(call) : nullptr;
  if (!result || !isRowMajor(*result))
    return;
  const auto parts = llvm::to_vector<2>(llvm::make_filter_range(
      call.operands, [](const Operand &view) { return !view.changes() && elementCount(view) > 0; }));
  if (parts.size() != 1 || parts[0].sizes != result->sizes || parts[0].dtype != result->dtype)
    return;
  call.operands = {parts[0], *result};
  call.op = "aten.clone";
  call.arguments = {operandAt(0), integer(kContiguousFormat)};
  markUnmeasured(call);
}

} // namespace

void elideCopies(Graph &graph) {
  llvm::for_each(graph.nodes, cloneInsteadOfJoining);
  std::vector<Users> users = findUsers(graph);
  llvm::DenseSet<NodeId> elided;
  for (size_t position = 0; position < graph.nodes.size(); ++position) {
    Node &call = graph.nodes[position];
    skipWidening(graph, users, position);
    if (!copiesValues(call))
      continue;
    if (canShare(graph, users, position)) {
      const BufferId copy = call.operands[1].buffer;
      users[copy].writers.erase(users[copy].writers.begin());
      replaceBuffer(graph, users, copy, call.operands[0].buffer);
      elided.insert(call.id);
    } else if (call.op == "aten.slice_backward") {
      // A slice of everything. Its backward would fill the result with zeros before it copies.
      call.op = "aten.clone";
      call.arguments = {operandAt(0), integer(kContiguousFormat)};
      markUnmeasured(call);
    }
  }
  std::erase_if(graph.nodes, [&](const Node &call) { return elided.contains(call.id); });
  eliminateDeadCode(graph);
}

} // namespace memopt::passes
