/// \file
/// Grouped products, which multiply each run of rows by its own expert, and the two operators that passes
/// turn them into.
#pragma once

#include "ir/Graph.h"

namespace memopt::ir {

/// `(ends, count)`: brings the ends of the groups to the host. Each result is for `count` groups, or the last
/// for fewer, and holds where its first group starts and where each ends.
inline constexpr llvm::StringLiteral kReadBounds = "experts.read_bounds";

/// `(left, right, bounds, groups, out)`: does the share of `aten._grouped_mm` that one result of the above
/// covers, where the whole has `groups`. If `right` is a stack, it is just those experts, and the call writes
/// their rows of `out`. Otherwise the groups lie along the summed dimension, and `out` is just their stack.
inline constexpr llvm::StringLiteral kMultiplyGroups = "experts.multiply";

/// Whether `call` is an `aten._grouped_mm` of one of those two forms. Its operands are then the two factors,
/// the ends and the result.
bool isGroupedProduct(const Node &call);

/// Whether `view` is all of its buffer, with one matrix after the other.
bool isWholeStack(const Graph &graph, const Operand &view);

/// How many experts go into each part if that stack is cut. All of them if it cannot be.
int64_t expertsPerPart(const Operand &stack);

} // namespace memopt::ir
