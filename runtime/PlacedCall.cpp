#include "runtime/PlacedCall.h"

#include "runtime/AllocatorHook.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {
namespace {

bool hasEmpty(const std::vector<ir::Argument> &arguments) {
  return llvm::any_of(arguments, [](const ir::Argument &argument) {
    return argument.kind == ir::Argument::Kind::Empty || hasEmpty(argument.items);
  });
}

bool sameLayout(const at::Tensor &tensor, const ir::Operand &view) {
  if (!tensor.defined() || tensor.scalar_type() != scalarType(view.dtype) ||
      tensor.sizes() != c10::IntArrayRef(view.sizes.data(), view.sizes.size()))
    return false;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    if (view.sizes[dim] > 1 && tensor.strides()[dim] != view.strides[dim])
      return tensor.numel() == 0;
  return true;
}

} // namespace

/// Gives each result its buffer and everything else a part of the workspace. A kernel normally repeats the
/// requests that it made when it was profiled; one that does not still runs if the workspace has room.
class PlacedCall::Placement final : public AllocationScope {
public:
  explicit Placement(const PlacedCall &call) : AllocationScope(call.device), call(call) {
    const std::vector<ir::Operand> &operands = call.node->operands;
    for (size_t index = 0; index < operands.size(); ++index) {
      if (operands[index].access == ir::Access::Workspace) {
        workspace = call.addresses[index];
        workspaceSize = sizeOf(operands[index]);
      }
    }
  }

  void *allocate(Bytes size) override {
    const int32_t request = requests++;
    const std::vector<ir::Operand> &operands = call.node->operands;
    for (size_t index = 0; index < operands.size(); ++index)
      if (operands[index].request == request && sizeOf(operands[index]) == size)
        return call.addresses[index];
    const Bytes offset = parts.take(size);
    if (offset + size > workspaceSize)
      throw Failure(call.node->op + " asked for " + toString(size) +
                        " that it did not need when it was profiled",
                    "its memory depends on tensor values or on a library's choice, so it cannot be planned");
    return workspace + offset.count;
  }

  bool release(void *address) override {
    auto *start = static_cast<std::byte *>(address);
    if (start >= workspace && start < workspace + workspaceSize.count)
      return parts.give({start - workspace});
    return llvm::is_contained(call.addresses, start);
  }

private:
  Bytes sizeOf(const ir::Operand &operand) const { return call.graph->buffers[operand.buffer].size; }

  const PlacedCall &call;
  std::byte *workspace = nullptr;
  Bytes workspaceSize;
  FirstFit parts;
  int32_t requests = 0;
};

PlacedCall::PlacedCall(const ir::Graph &graph, const ir::Node &node, std::vector<std::byte *> addresses,
                       c10::Device device)
    : graph(&graph), node(&node), addresses(std::move(addresses)), device(device), op(node.op) {
  usesHostValues =
      llvm::any_of(node.operands, [this](const ir::Operand &operand) { return onHost(operand); });
  if (!usesHostValues && !hasEmpty(node.arguments))
    arguments = bind({});
}

Stack PlacedCall::bind(const HostValues &hostValues) const {
  // An operand that is passed twice is one tensor, or `addmm` would copy its sum onto itself.
  std::vector<at::Tensor> tensors(node->operands.size());
  return op.bind(*node, device, [&](size_t index) {
    const ir::Operand &operand = node->operands[index];
    if (!tensors[index].defined())
      tensors[index] =
          onHost(operand) ? hostValues.at(operand.buffer) : tensorAt(addresses[index], operand, device);
    return tensors[index];
  });
}

void PlacedCall::run(HostValues &hostValues) const {
  Stack stack = arguments ? *arguments : bind(hostValues);
  {
    const Placement placement(*this);
    op.call(stack, node->gradMode);
  }
  checkResults(stack, hostValues);
}

void PlacedCall::checkResults(const Stack &results, HostValues &hostValues) const {
  const std::vector<at::Tensor> tensors = tensorsIn(results);
  for (size_t index = 0; index < node->operands.size(); ++index) {
    const ir::Operand &operand = node->operands[index];
    if (operand.result < 0)
      continue;
    const at::Tensor &result = tensors.at(operand.result);
    if (onHost(operand)) {
      hostValues[operand.buffer] = result;
      continue;
    }
    if (!sameLayout(result, operand))
      throw Failure(node->op + " returned another shape than when it was profiled",
                    "its result depends on tensor values, so it cannot be planned");
    const std::byte *planned = addresses[index] + operand.offset * ir::elementSize(operand.dtype);
    if (result.numel() == 0 || result.const_data_ptr() == planned)
      continue;
    // The result may only be moved if it is not sitting where another one belongs.
    if (llvm::count_if(node->operands, [](const ir::Operand &other) { return other.result >= 0; }) > 1)
      throw Failure(node->op + " allocated its results differently than when it was profiled",
                    "its memory depends on tensor values or on a library's choice, so it cannot be planned");
    const PlainDispatch plain;
    tensorAt(addresses[index], operand, device).copy_(result);
  }
}

OptimizerWork placeBuiltin(const ir::Node &node, const std::vector<std::byte *> &addresses) {
  const auto at = [&](size_t index) -> void * {
    if (index >= node.operands.size() || ir::elementCount(node.operands[index]) == 0)
      return nullptr;
    return addresses[index] + node.operands[index].offset * ir::elementSize(node.operands[index].dtype);
  };
  const int64_t count = ir::elementCount(node.operands.at(0));
  if (node.op == ir::builtin::kFinish)
    return optimizer::Finish{count, static_cast<double *>(at(0)), static_cast<Controls *>(at(1)),
                             static_cast<Verdict *>(at(2))};
  const auto format = static_cast<WeightFormat>(node.arguments.at(0).integer);
  const bool wide = node.arguments.at(1).integer != 0;
  if (node.op == ir::builtin::kCollect)
    return optimizer::Collect{
        format, wide, count, at(0), at(1), static_cast<double *>(at(2)), static_cast<Controls *>(at(3))};
  const Rule *rule = static_cast<Rule *>(at(5)) + (node.deferred ? 1 : 0);
  return optimizer::Update{format, wide,  count, at(0), at(1),
                           at(2),  at(3), at(4), rule,  static_cast<Verdict *>(at(6))};
}

} // namespace memopt::runtime
