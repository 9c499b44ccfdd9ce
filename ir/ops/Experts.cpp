#include "ir/ops/Experts.h"

#include "ir/ChunkLayout.h"
#include "ir/Editing.h"

#include <numeric>

namespace memopt::ir {
namespace {

/// Each part is a kernel, which must still fill a large GPU.
constexpr int64_t kMostParts = 8;

} // namespace

bool isGroupedProduct(const Node &call) {
  const auto passes = [&](int64_t index) {
    return call.arguments[index].kind == Argument::Kind::Operand && call.arguments[index].integer == index;
  };
  const Operand *result = call.op == "aten._grouped_mm" ? soleResult(call) : nullptr;
  if (!result || result - call.operands.data() != 3 || call.arguments.size() < 3 || !passes(0) ||
      !passes(1) || !passes(2))
    return false;
  const Operand &left = call.operands[0], &right = call.operands[1], &ends = call.operands[2];
  const Operand &stack = right.sizes.size() == 3 ? right : *result;
  return left.sizes.size() == 2 && right.sizes.size() + result->sizes.size() == 5 &&
         stack.sizes.size() == 3 && ends.sizes == Shape{stack.sizes[0]} && left.dtype == result->dtype &&
         elementCount(stack) > 0;
}

bool isWholeStack(const Graph &graph, const Operand &view) {
  return view.sizes.size() == 3 && coversBuffer(graph, view) &&
         view.strides[0] == view.sizes[1] * view.sizes[2];
}

int64_t expertsPerPart(const Operand &stack) {
  // A part starts where a piece of optimizer state may.
  const int64_t experts = stack.sizes[0], step = kPieceElements / std::gcd(stack.strides[0], kPieceElements);
  return std::min(experts, roundUp(divideUp(experts, kMostParts), step));
}

} // namespace memopt::ir
