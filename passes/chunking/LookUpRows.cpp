#include "passes/chunking/LookUpRows.h"

#include "ir/Editing.h"
#include "ir/RowLookup.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::passes {
namespace {

using namespace ir;

/// A kernel that reads over the link does not overlap other kernels, as a copy does. So it must read this
/// many times less.
constexpr int64_t kLeastSaving = 4;

/// Whether `call` only copies whole rows of `table`.
bool copiesRowsOf(const Node &call, BufferId table) {
  const Operand *result = atenName(call) == "embedding" ? soleResult(call) : nullptr;
  if (!result || call.operands.size() < 3)
    return false;
  const Operand &rows = call.operands[0], &indices = call.operands[1];
  return rows.buffer == table && indices.buffer != table && rows.sizes.size() == 2 && rows.strides[1] == 1 &&
         (indices.dtype == DType::I64 || indices.dtype == DType::I32) &&
         indices.sizes.size() <= kMostLookupDimensions && elementCount(*result) > 0 && isRowMajor(*result);
}

/// By buffer, the positions of the calls that look rows up in a frozen parameter that has no other use.
std::map<BufferId, llvm::SmallVector<size_t, 4>> findLookups(const Graph &graph) {
  std::map<BufferId, llvm::SmallVector<size_t, 4>> lookups;
  std::vector<Users> users = findUsers(graph);
  for (BufferId id = 0; id < std::ssize(graph.buffers); ++id)
    if (const Buffer &buffer = graph.buffers[id];
        buffer.role == Role::Parameter && !buffer.format && !users[id].all.empty() &&
        llvm::all_of(users[id].all, [&](size_t position) { return copiesRowsOf(graph.nodes[position], id); }))
      lookups[id] = std::move(users[id].all);
  return lookups;
}

Bytes bytesReadBy(const Node &lookup) {
  const Operand &result = *soleResult(lookup);
  return {elementCount(result) * elementSize(result.dtype)};
}

} // namespace

std::set<std::string> findSparselyReadTables(const Graph &graph) {
  std::set<std::string> tables;
  for (const auto &[id, positions] : findLookups(graph)) {
    Bytes read;
    for (size_t position : positions)
      read += bytesReadBy(graph.nodes[position]);
    if (read * kLeastSaving <= graph.buffers[id].size)
      tables.insert(graph.buffers[id].name);
  }
  return tables;
}

void lookUpRows(Graph &graph, const std::set<std::string> &tables, const Machine &machine) {
  if (tables.empty())
    return;
  for (const auto &[id, positions] : findLookups(graph)) {
    const std::string &name = graph.buffers[id].name;
    if (!tables.contains(name))
      continue;
    for (size_t position : positions) {
      Node &call = graph.nodes[position];
      const Operand table = call.operands[0], indices = call.operands[1], result = *soleResult(call);
      const int64_t width = elementSize(table.dtype);
      call.time = machine.kernelLatency + bytesReadBy(call) / machine.toDevice;
      call.op = kLookUpRows.str();
      call.operands = {indices, result};
      call.arguments = {{.kind = Argument::Kind::String, .text = name},
                        integer(table.sizes[0]),
                        integer(table.offset * width),
                        integer(table.strides[0] * width)};
    }
  }
  dropUnusedBuffers(graph);
}

} // namespace memopt::passes
