#include "runtime/executor/PlacedCall.h"

#include "ir/UpdateCalls.h"
#include "runtime/Tensors.h"
#include "runtime/device/AllocatorHook.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>

namespace memopt::runtime {
namespace {

bool hasEmpty(const std::vector<ir::Argument> &arguments) {
  return llvm::any_of(arguments, [](const ir::Argument &argument) {
    return argument.kind == ir::Argument::Kind::Empty || hasEmpty(argument.items);
  });
}

bool sameShape(const at::Tensor &tensor, const ir::Operand &view) {
  return tensor.defined() && tensor.scalar_type() == scalarType(view.dtype) &&
         tensor.sizes() == c10::IntArrayRef(view.sizes.data(), view.sizes.size());
}

bool sameStrides(const at::Tensor &tensor, const ir::Operand &view) {
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    if (view.sizes[dim] > 1 && tensor.strides()[dim] != view.strides[dim])
      return false;
  return true;
}

} // namespace

/// Gives each result its buffer and everything else a part of the workspace. A kernel normally repeats the
/// requests that it made when it was profiled; what does not fit the workspace overflows to the host.
class PlacedCall::Placement final : public AllocationScope {
public:
  Placement(const PlacedCall &call, OverflowMemory *overflow)
      : AllocationScope(call.device), call(call), overflow(overflow) {
    const std::vector<ir::Operand> &operands = call.node->operands;
    for (size_t index = 0; index < operands.size(); ++index) {
      if (operands[index].access == ir::Access::Workspace) {
        workspace = call.addresses[index];
        workspaceSize = sizeOf(operands[index]);
      }
    }
  }

  ~Placement() override {
    if (overflowed)
      overflow->giveAll();
  }

  void *allocate(Bytes size) override {
    given.push_back(place(size));
    return given.back();
  }

  bool release(void *address) override {
    auto *start = static_cast<std::byte *>(address);
    if (start >= workspace && start < workspace + workspaceSize.count)
      return parts.give({start - workspace});
    llvm::erase_value(taken, start);
    return llvm::is_contained(call.addresses, start) || (overflowed && overflow->give(start));
  }

  Bytes roomForTrials() const override { return workspaceSize; }

  std::byte *takeOverflow(Bytes size) {
    if (!overflow)
      throw Failure(call.node->op + " needs more memory than when it was profiled");
    overflowed = true;
    return overflow->take(size);
  }

  /// The number of the last request that was given `address`, or -1.
  int32_t requestAt(const void *address) const {
    return static_cast<int32_t>(std::find(given.rbegin(), given.rend(), address).base() - given.begin()) - 1;
  }

  bool overflowed = false;
  Bytes wanted; ///< A workspace that would have held the requests that have overflowed.

private:
  Bytes sizeOf(const ir::Operand &operand) const { return call.graph->buffers[operand.buffer].size; }

  /// The unused range of a result of this size, or null.
  std::byte *takeResult(Bytes size, llvm::function_ref<bool(size_t)> suits) {
    const std::vector<ir::Operand> &operands = call.node->operands;
    for (size_t index = 0; index < operands.size(); ++index)
      if (suits(index) && sizeOf(operands[index]) == size &&
          !llvm::is_contained(taken, call.addresses[index]))
        return taken.emplace_back(call.addresses[index]);
    return nullptr;
  }

  std::byte *place(Bytes size) {
    if (std::byte *range =
            takeResult(size, [&](size_t index) { return call.requests[index] == std::ssize(given); }))
      return range;
    const Bytes offset = parts.take(size);
    if (offset + size <= workspaceSize)
      return workspace + offset.count;
    parts.give(offset);
    // A kernel that takes another path for this shape may ask for its result sooner or later.
    if (std::byte *range =
            takeResult(size, [&](size_t index) { return call.node->operands[index].request >= 0; }))
      return range;
    beyond += aligned(size);
    wanted = std::max(wanted, offset + beyond);
    return takeOverflow(size);
  }

  const PlacedCall &call;
  OverflowMemory *overflow;
  std::byte *workspace = nullptr;
  Bytes workspaceSize, beyond;
  FirstFit parts;
  llvm::SmallVector<std::byte *, 8> given; ///< By request.
  llvm::SmallVector<std::byte *, 4> taken; ///< The results' ranges that are in use.
};

PlacedCall::PlacedCall(const ir::Graph &graph, const ir::Node &node, std::vector<std::byte *> addresses,
                       c10::Device device)
    : graph(&graph), node(&node), addresses(std::move(addresses)), device(device), op(node.op) {
  usesHostValues =
      llvm::any_of(node.operands, [this](const ir::Operand &operand) { return onHost(operand); });
  for (const ir::Operand &operand : node.operands)
    requests.push_back(operand.request);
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

void PlacedCall::run(HostValues &hostValues, OverflowMemory *overflow) const {
  // Many a plan runs only once, and its tensors are cheapest to make and to free as they are needed.
  if (std::exchange(hasRun, true) && !arguments && !usesHostValues && !hasEmpty(node->arguments))
    arguments = bind({});
  Stack stack = arguments ? *arguments : bind(hostValues);
  std::optional<Bytes> wanted;
  {
    Placement placement(*this, overflow);
    op.call(stack, *node);
    placeResults(stack, hostValues, placement);
    if (placement.overflowed)
      wanted = placement.wanted;
  }
  if (wanted)
    overflow->note(node->op, *wanted, ++overflows);
}

/// Moves each result that the kernel did not make in its planned range.
void PlacedCall::placeResults(const Stack &results, HostValues &hostValues, Placement &placement) const {
  const std::vector<at::Tensor> tensors = tensorsIn(results);
  std::vector<std::pair<size_t, at::Tensor>> misplaced;
  for (size_t index = 0; index < node->operands.size(); ++index) {
    const ir::Operand &operand = node->operands[index];
    if (operand.result < 0)
      continue;
    const at::Tensor &result = tensors.at(operand.result);
    if (onHost(operand)) {
      hostValues[operand.buffer] = result;
      continue;
    }
    if (!sameShape(result, operand))
      throw Failure(node->op + " returned another shape than when it was profiled",
                    "its result depends on tensor values, so use --mode paged");
    const std::byte *planned = addresses[index] + operand.offset * ir::elementSize(operand.dtype);
    if (result.numel() > 0 && (result.const_data_ptr() != planned || !sameStrides(result, operand)))
      misplaced.emplace_back(index, result);
  }
  if (misplaced.empty())
    return;

  const PlainDispatch plain;
  for (auto &[index, result] : misplaced) {
    const void *memory = result.storage().data();
    requests[index] = sameStrides(result, node->operands[index]) ? placement.requestAt(memory) : -1;
    const auto isTarget = [&](const auto &other) { return addresses[other.first] == memory; };
    if (llvm::any_of(misplaced, isTarget)) { // Another result is about to move there.
      const ir::Operand dense = denseViewOf(result);
      result = tensorAt(placement.takeOverflow(extent(dense)), dense, device).copy_(result);
    }
  }
  for (const auto &[index, result] : misplaced)
    copyInto(tensorAt(addresses[index], node->operands[index], device), result);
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
                             static_cast<GradientStats *>(at(2))};
  const auto format = static_cast<WeightFormat>(node.arguments.at(0).integer);
  const bool wide = node.arguments.at(1).integer != 0;
  if (node.op == ir::builtin::kCollect)
    return optimizer::Collect{
        format, wide, count, at(0), at(1), static_cast<double *>(at(2)), static_cast<Controls *>(at(3))};
  const size_t settings = ir::settingsOperandOf(node), master = settings - 1;
  optimizer::Update update{format,
                           wide,
                           count,
                           at(0),
                           at(1),
                           {},
                           at(master),
                           static_cast<UpdateSettings *>(at(settings)) + (node.deferred ? 1 : 0),
                           static_cast<GradientStats *>(at(settings + 1)),
                           node.arguments.size() > 2};
  for (size_t index = 2; index < master; ++index)
    update.slots[index - 2] = at(index);
  return update;
}

} // namespace memopt::runtime
