#include "frontend/capture/IndexCounts.h"

#include "ir/IndexLimits.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/STLExtras.h>

namespace memopt::frontend {
namespace {

/// A call with a limit makes a new buffer. So if it is the last writer, it is the only one.
ir::IndexLimit limitOf(const Recorder &recorder, const ir::Operand &read) {
  const ir::Node *writer = recorder.lastWriter(read.buffer);
  if (!writer)
    return std::nullopt;
  const ir::Operand &result = *llvm::find_if(writer->operands, [&](const ir::Operand &view) {
    return view.changes() && view.buffer == read.buffer;
  });
  return ir::indexLimit(recorder.graph, *writer, result,
                        [&](const ir::Operand &source) { return limitOf(recorder, source); });
}

} // namespace

bool countBoundedIndices(const Recorder &recorder, const c10::OperatorHandle &op, runtime::Stack &stack) {
  if (runtime::nameOf(op) != "aten.bincount")
    return false;
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  const at::Tensor indices = arguments[0].toTensor();
  const int64_t bins = arguments[2].toInt();
  if (!arguments[1].isNone() || indices.dim() != 1 || indices.scalar_type() != c10::kLong ||
      indices.is_neg() || !recorder.isStandIn(indices))
    return false;
  const ir::IndexLimit limit = limitOf(recorder, recorder.operandOf(indices));
  if (!limit || *limit > bins)
    return false;
  torch::jit::drop(stack, arguments.size());
  stack.emplace_back(indices.new_zeros({bins}).scatter_add_(0, indices, indices.new_ones(indices.sizes())));
  return true;
}

} // namespace memopt::frontend
