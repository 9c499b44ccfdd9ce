/// \file
/// Calls that reduce rows or sum columns, as programs.
#include "passes/fusion/Translator.h"

#include "ir/Editing.h"
#include "ir/ops/Axes.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringSwitch.h>

#include <numeric>

namespace memopt::fusion {
namespace {

using Call = Translator &;
using ir::Operand;
using ir::Shape;

Term rowSum(Term term) { return apply(Op::RowSum, term); }
Term over(Term term, double count) { return term / term.owner->constant(count); }

bool isContiguous(const Operand *view) { return !view || ir::isRowMajor(*view); }

struct Reduced {
  double count;   ///< Of the elements that go into one.
  bool isColumns; ///< The dimensions that stay are the ones that run fastest in memory.
};

/// For a call whose arguments start with a tensor and the dimensions to reduce.
Reduced visitReduction(Call call) {
  const Operand &input = call.tensor(0);
  const int64_t rank = std::ssize(input.sizes);
  const std::vector<ir::Argument> &dims = call.argument(1).items;
  const auto isReduced = [&](int64_t dim) {
    return dims.empty() || llvm::any_of(dims, [&](const ir::Argument &given) {
             return given.integer == dim || given.integer == dim - rank;
           });
  };
  Shape reduced, kept;
  int64_t count = 1;
  bool isColumns = false;
  for (int64_t dim : memoryOrder(input)) {
    (isReduced(dim) ? reduced : kept).push_back(dim);
    count *= isReduced(dim) ? input.sizes[dim] : 1;
    if (input.sizes[dim] > 1 && input.strides[dim] > 0)
      isColumns = !isReduced(dim);
  }
  llvm::sort(kept);
  Shape order = isColumns ? reduced : kept;
  order.append(isColumns ? kept : reduced);
  call.visit(input.sizes, order, isColumns ? ir::elementCount(input) / count : count);
  call.require(isColumns || count <= kLongestHeldRow); // ATen shares a longer row among blocks.
  call.require(call.result() && isContiguous(call.result()) && ir::isFloating(call.result()->dtype));
  return {static_cast<double>(count), isColumns};
}

/// Makes rows of the last `rank` dimensions of the first argument, and returns their length.
double visitRows(Call call, size_t rank) {
  const Shape &sizes = call.tensor(0).sizes;
  Shape order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const int64_t columns = std::accumulate(sizes.end() - std::min(rank, sizes.size()), sizes.end(), int64_t{1},
                                          std::multiplies<>());
  call.visit(sizes, order, columns);
  call.require(isContiguous(call.result(0)) && isContiguous(call.result(1)) && isContiguous(call.result(2)));
  return static_cast<double>(columns);
}

void visitLastDimension(Call call, size_t dimArgument) {
  const int64_t dim = call.argument(dimArgument).integer;
  call.require(dim == -1 || dim + 1 == std::ssize(call.tensor(0).sizes));
  visitRows(call, 1);
}

/// The input, cast as a `dtype` argument asks.
Term summand(Call call) { return call.result() ? call.round(call[0], call.result()->dtype) : call[0]; }

void sum(Call call) {
  if (visitReduction(call).isColumns)
    call.store(call.result(), summand(call), Op::StoreColumnSum);
  else
    call.store(call.result(), rowSum(summand(call)), Op::StoreRow);
}

void mean(Call call) {
  const Reduced reduced = visitReduction(call);
  call.require(!reduced.isColumns &&
               (!call.has(3) || (call.result() && call.result()->dtype == ir::DType::F32)));
  call.store(call.result(), over(rowSum(call[0]), reduced.count), Op::StoreRow);
}

void largest(Call call) {
  call.require(!visitReduction(call).isColumns);
  call.store(call.result(), apply(Op::RowMax, call[0]), Op::StoreRow);
}

template <bool root> void variance(Call call) {
  const Reduced reduced = visitReduction(call);
  const double freedom = reduced.count - (call.has(2) ? call.number(2) : 1);
  call.require(!reduced.isColumns && freedom > 0);
  const Term centred = call[0] - over(rowSum(call[0]), reduced.count);
  const Term value = over(rowSum(centred * centred), freedom);
  call.store(call.result(), root ? apply(Op::Sqrt, value) : value, Op::StoreRow);
}

void layerNorm(Call call) {
  const double columns = visitRows(call, call.argument(1).items.size());
  const Term average = over(rowSum(call[0]), columns);
  const Term centred = call[0] - average;
  const Term scale = apply(Op::Rsqrt, over(rowSum(centred * centred), columns) + call[4]);
  const Term weighted = call.has(2) ? centred * scale * call[2] : centred * scale;
  call.store(call.result(0), call.has(3) ? weighted + call[3] : weighted);
  call.store(call.result(1), average, Op::StoreRow);
  call.store(call.result(2), scale, Op::StoreRow);
}

void layerNormBackward(Call call) {
  const double columns = visitRows(call, call.argument(2).items.size());
  const size_t rank = call.tensor(0).sizes.size();
  call.require(call.tensor(3).sizes.size() == rank && call.tensor(4).sizes.size() == rank);
  const Term normal = (call[1] - call[3]) * call[4];
  const Term weighted = call.has(5) ? call[0] * call[5] : call[0];
  const Term shift = over(rowSum(weighted), columns);
  const Term tilt = over(rowSum(weighted * normal), columns);
  call.store(call.result(0), (weighted - shift - normal * tilt) * call[4]);
  call.store(call.result(1), call[0] * normal, Op::StoreColumnSum);
  call.store(call.result(2), call[0], Op::StoreColumnSum);
}

void rmsNorm(Call call) {
  const double columns = visitRows(call, call.argument(1).items.size());
  const Term epsilon = call.has(3) ? call[3] : call.constant(std::numeric_limits<float>::epsilon());
  const Term scale = apply(Op::Rsqrt, over(rowSum(call[0] * call[0]), columns) + epsilon);
  call.store(call.result(0), call.has(2) ? call[0] * scale * call[2] : call[0] * scale);
  call.store(call.result(1), scale, Op::StoreRow);
}

void rmsNormBackward(Call call) {
  const double columns = visitRows(call, call.argument(2).items.size());
  call.require(call.tensor(3).sizes.size() == call.tensor(0).sizes.size());
  const Term normal = call[1] * call[3];
  const Term weighted = call.has(4) ? call[0] * call[4] : call[0];
  call.store(call.result(0), (weighted - normal * over(rowSum(weighted * normal), columns)) * call[3]);
  call.store(call.result(1), call[0] * normal, Op::StoreColumnSum);
}

/// For an argument with one value for each row of a matrix, or one for all.
Term perRow(Call call, size_t index) {
  Operand view = call.tensor(index);
  view.sizes.resize(2, 1);
  view.strides.resize(2, 0);
  return call.load(call.tensor(index), view);
}

Term whereEqual(Term a, Term b, Term yes, Term no) {
  return a.owner->apply(Op::Where, {apply(Op::Equal, a, b), yes, no});
}

/// Capture never sees this composite, so it is from `pickClasses`, and its indices are in range.
void pickClass(Call call) {
  const bool isMatrix = call.tensor(0).sizes.size() == 2;
  visitLastDimension(call, 2);
  call.require(isMatrix);
  if (isMatrix)
    call.store(call.result(), rowSum(whereEqual(call.coordinate(1), call[1], call[0], call.constant(0))),
               Op::StoreRow);
}

/// The forward call has checked the classes.
void classLossBackward(Call call) {
  const Operand *result = call.result();
  const bool suits = result && result->sizes.size() == 2 && result->sizes[1] > kLongestHeldRow &&
                     result->sizes[1] <= kLongestRow && isContiguous(result) && !call.has(3);
  call.require(suits);
  if (!suits)
    return;
  call.visit(result->sizes, {0, 1});
  const Term target = perRow(call, 2), zero = call.constant(0);
  const Term gradient = call.number(4) == ir::kReduceMean ? perRow(call, 0) / call[6] : perRow(call, 0);
  call.store(result,
             whereEqual(call.coordinate(1), target, whereEqual(target, call[5], zero, -gradient), zero));
}

template <bool logarithm> void softmax(Call call) {
  visitLastDimension(call, 1);
  const Term shifted = call[0] - apply(Op::RowMax, call[0]);
  const Term weight = apply(Op::Exp, shifted);
  const Term total = rowSum(weight);
  call.store(call.result(), logarithm ? shifted - apply(Op::Log, total) : weight / total);
}

template <bool logarithm> void softmaxBackward(Call call) {
  visitLastDimension(call, 2);
  call.store(call.result(), logarithm ? call[0] - apply(Op::Exp, call[1]) * rowSum(call[0])
                                      : call[1] * (call[0] - rowSum(call[0] * call[1])));
}

} // namespace

bool translateReduction(llvm::StringRef op, Translator &call) {
  const auto rule = llvm::StringSwitch<void (*)(Call)>(op)
                        .Case("sum.dim_IntList", sum)
                        .Case("mean.dim", mean)
                        .Case("amax", largest)
                        .Case("var.correction", variance<false>)
                        .Case("std.correction", variance<true>)
                        .Case("native_layer_norm", layerNorm)
                        .Case("native_layer_norm_backward", layerNormBackward)
                        .Case("_fused_rms_norm", rmsNorm)
                        .Case("_fused_rms_norm_backward", rmsNormBackward)
                        .Case("take_along_dim", pickClass)
                        .Case("nll_loss_backward", classLossBackward)
                        .Case("_softmax", softmax<false>)
                        .Case("_log_softmax", softmax<true>)
                        .Case("_softmax_backward_data", softmaxBackward<false>)
                        .Case("_log_softmax_backward_data", softmaxBackward<true>)
                        .Default(nullptr);
  if (rule)
    rule(call);
  return rule != nullptr;
}

} // namespace memopt::fusion
