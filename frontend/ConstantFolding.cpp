#include "frontend/ConstantFolding.h"

#include "runtime/Operators.h"
#include "runtime/Tensors.h"

#include <llvm/ADT/STLExtras.h>

#include <set>

namespace memopt::frontend {
namespace {

constexpr Bytes kMostMemory{int64_t{2} << 30};

/// The calls that `buffer` depends on, in order, if they start from constants alone.
std::optional<std::vector<const ir::Node *>> recipeFor(const ir::Graph &graph, ir::BufferId buffer) {
  std::set<ir::BufferId> needed;
  Bytes memory;
  const auto need = [&](ir::BufferId id) {
    const ir::Buffer &wanted = graph.buffers[id];
    if (needed.insert(id).second)
      memory += wanted.size;
    return memory <= kMostMemory &&
           (wanted.role == ir::Role::Constant || wanted.role == ir::Role::Activation ||
            wanted.role == ir::Role::Temporary);
  };
  if (!need(buffer))
    return std::nullopt;
  std::vector<const ir::Node *> recipe;
  for (const ir::Node &node : llvm::reverse(graph.nodes)) {
    const auto isNeeded = [&](const ir::Operand &operand) {
      return operand.changes() && needed.contains(operand.buffer);
    };
    if (llvm::none_of(node.operands, isNeeded))
      continue;
    if (node.draw >= 0 ||
        !llvm::all_of(node.operands, [&](const ir::Operand &operand) { return need(operand.buffer); }))
      return std::nullopt;
    recipe.push_back(&node);
  }
  std::reverse(recipe.begin(), recipe.end());
  return recipe;
}

} // namespace

std::optional<at::Tensor> foldConstant(const ir::Graph &graph,
                                       const std::vector<runtime::StateTensor> &constants,
                                       const ir::Operand &view) {
  const auto recipe = recipeFor(graph, view.buffer);
  if (!recipe)
    return std::nullopt;
  const runtime::PlainDispatch plain;
  std::map<ir::BufferId, c10::Storage> storages;
  for (const runtime::StateTensor &constant : constants)
    storages[constant.view.buffer] = constant.source.storage();
  const auto tensorFor = [&](const ir::Operand &operand) {
    c10::Storage &storage = storages[operand.buffer];
    if (!storage)
      storage = c10::Storage(c10::Storage::use_byte_size_t(), graph.buffers[operand.buffer].size.count,
                             c10::GetAllocator(c10::kCPU));
    return runtime::tensorOn(storage, operand);
  };
  try {
    for (const ir::Node *node : *recipe) {
      const runtime::Operator op(node->op);
      runtime::Stack stack =
          op.bind(*node, c10::kCPU, [&](size_t index) { return tensorFor(node->operands[index]); });
      op.call(stack, node->gradMode);
      // The host's kernel may lay a result out differently, and later views assume the device's layout.
      const std::vector<at::Tensor> results = runtime::tensorsIn(stack);
      for (const ir::Operand &operand : node->operands)
        if (operand.result >= 0)
          tensorFor(operand).copy_(results.at(operand.result));
    }
  } catch (const c10::Error &) {
    return std::nullopt;
  }
  return tensorFor(view);
}

} // namespace memopt::frontend
