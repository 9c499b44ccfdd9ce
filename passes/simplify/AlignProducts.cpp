#include "ir/Editing.h"
#include "passes/simplify/Simplify.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace memopt::passes {
namespace {

using namespace ir;

constexpr int64_t kAlignedElements = 8;

/// With a shorter side, the product costs little more than the copies. Rows count as they are in the plan.
constexpr double kShortestSide = 256;

/// The index of the left factor among the operands of a large 16-bit product.
std::optional<size_t> leftFactor(const Graph &graph, const Node &call) {
  const bool adds = call.op == "aten.addmm" || call.op == "aten.addmm.dtype_out";
  const size_t left = adds ? 1 : 0;
  const auto isLarge = [&](const Operand &view) {
    return view.access == Access::Read && is16Bit(view.dtype) && view.sizes.size() == 2 &&
           static_cast<double>(std::min(view.sizes[0], view.sizes[1])) *
                   graph.buffers[view.buffer].growth.value_or(1) >=
               kShortestSide;
  };
  if ((!adds && call.op != "aten.mm" && call.op != "aten.mm.dtype") || call.operands.size() < left + 2 ||
      !isLarge(call.operands[left]) || !isLarge(call.operands[left + 1]))
    return std::nullopt;
  return left;
}

Operand transposed(Operand matrix) {
  std::ranges::reverse(matrix.sizes);
  std::ranges::reverse(matrix.strides);
  return matrix;
}

int64_t alignedSide(int64_t side) { return roundUp(side, kAlignedElements); }

Operand asRead(Operand view) {
  view.access = Access::Read;
  view.result = -1;
  return view;
}

/// All of a new buffer, as a call's result.
Operand define(Graph &graph, const Node &product, DType dtype, const Shape &sizes, BufferId like) {
  Operand view{.access = Access::Define, .dtype = dtype, .sizes = sizes, .strides = sizes, .result = 0};
  int64_t count = 1;
  for (int64_t &stride : llvm::reverse(view.strides))
    stride = std::exchange(count, count * stride);
  view.buffer = addTransient(graph, {count * elementSize(dtype)}, product.phase);
  graph.buffers.back().growth = graph.buffers[like].growth;
  return view;
}

Operand pad(Graph &graph, Node &product, const Operand &view, const Shape &sizes) {
  Shape amounts;
  for (size_t dim = sizes.size(); dim-- > 0;)
    amounts.append({0, sizes[dim] - view.sizes[dim]});
  Node call = callLike(product, "aten.constant_pad_nd", {operandAt(0), integers(amounts), integer(0)});
  const Operand copy = define(graph, product, view.dtype, sizes, view.buffer);
  call.operands = {view, copy};
  graph.append(std::move(call));
  markUnmeasured(product);
  return asRead(copy);
}

/// A view of `factor` with these sizes, and zeros where it has grown.
Operand alignFactor(Graph &graph, Node &product, const Operand &factor, const Shape &sizes) {
  if (factor.strides[0] == 1 && factor.strides[1] != 1)
    return transposed(alignFactor(graph, product, transposed(factor), {sizes[1], sizes[0]}));
  if (factor.sizes == sizes && sizes[1] % kAlignedElements == 0)
    return factor;
  Operand copy = pad(graph, product, factor, {sizes[0], alignedSide(sizes[1])});
  copy.sizes = sizes;
  return copy;
}

void align(Graph &graph, Node product, size_t index) {
  Operand &left = product.operands[index], &right = product.operands[index + 1];
  const Operand *made = soleResult(product);
  const bool widens = made && made == &right + 1 && product.op != "aten.mm.dtype" && made->sizes.size() == 2;
  const bool runsAlongInner = left.strides[1] == 1 || right.strides[0] == 1;
  const int64_t inner = runsAlongInner ? alignedSide(left.sizes[1]) : left.sizes[1];
  const int64_t columns = widens ? alignedSide(right.sizes[1]) : right.sizes[1];
  const bool grows = columns != right.sizes[1];
  if (Operand &bias = product.operands.front();
      grows && index == 1 && !bias.sizes.empty() && bias.sizes.back() > 1) {
    Shape sizes = bias.sizes;
    sizes.back() = columns;
    bias = pad(graph, product, bias, sizes);
  }
  left = alignFactor(graph, product, left, {left.sizes[0], inner});
  right = alignFactor(graph, product, right, {inner, columns});
  if (!grows) {
    graph.nodes.push_back(std::move(product));
    return;
  }
  Node copy = callLike(product, "aten.clone", {operandAt(0), integer(kContiguousFormat)});
  Operand wide = define(graph, product, made->dtype, {made->sizes[0], columns}, made->buffer);
  const Operand result = std::exchange(product.operands[index + 2], wide);
  wide.sizes = result.sizes;
  copy.operands = {asRead(wide), result};
  graph.nodes.push_back(std::move(product));
  graph.append(std::move(copy));
}

} // namespace

void alignProducts(Graph &graph) {
  for (Node &call : std::exchange(graph.nodes, {})) {
    if (const std::optional<size_t> left = leftFactor(graph, call))
      align(graph, std::move(call), *left);
    else
      graph.nodes.push_back(std::move(call));
  }
  numberVersions(graph);
  // Both products of a backward pass read the same gradient, and all tiles the same weight.
  eliminateCommonSubexpressions(graph);
}

} // namespace memopt::passes
