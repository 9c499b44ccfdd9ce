#include "ir/Editing.h"
#include "passes/simplify/Simplify.h"

#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/StringMap.h>

namespace memopt::passes {
namespace {

using namespace ir;

/// Equal for calls that make the same. Across phases the first result would have to be kept for long.
void writeKey(std::string &key, const Graph &graph, const Node &call) {
  key = call.op;
  appendKey(key, {static_cast<int64_t>(call.phase), call.gradMode, std::ssize(call.flags)});
  for (const auto &[name, value] : call.flags)
    appendKey(key.append(name), value);
  appendKey(key, call.arguments);
  for (const Operand &view : call.operands) {
    if (view.access == Access::Workspace)
      continue;
    appendKey(key, {view.changes() ? -1 : view.buffer, view.version, graph.buffers[view.buffer].size.count,
                    static_cast<int64_t>(view.dtype), view.offset, std::ssize(view.sizes)});
    appendKey(key, view.sizes);
    appendKey(key, view.strides);
  }
}

} // namespace

void eliminateCommonSubexpressions(Graph &graph) {
  std::vector<Users> users = findUsers(graph);
  llvm::StringMap<BufferId> made;
  llvm::DenseSet<NodeId> repeats;
  std::string key;
  for (const Node &call : graph.nodes) {
    const Operand *result = soleResult(call);
    if (!result || atenName(call).empty() || !isTransient(graph.buffers[result->buffer]) ||
        users[result->buffer].writers.size() != 1)
      continue;
    writeKey(key, graph, call);
    const auto [first, isNew] = made.try_emplace(key, result->buffer);
    if (isNew)
      continue;
    repeats.insert(call.id);
    users[result->buffer].writers.clear();
    replaceBuffer(graph, users, result->buffer, first->second);
  }
  std::erase_if(graph.nodes, [&](const Node &call) { return repeats.contains(call.id); });
  eliminateDeadCode(graph);
}

} // namespace memopt::passes
