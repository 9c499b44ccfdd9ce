/// \file
/// The range of the indices that calls such as `topk` return, which follows from shapes alone.
#pragma once

#include "ir/Graph.h"

#include <llvm/ADT/STLFunctionalExtras.h>

namespace memopt::ir {

/// Every element of a buffer is an i64 from 0 up to, but not including, this.
using IndexLimit = std::optional<int64_t>;

/// The limit of the buffer that `call` fills through `result`. `limitOf` gives that of a buffer that it
/// reads.
IndexLimit indexLimit(const Graph &graph, const Node &call, const Operand &result,
                      llvm::function_ref<IndexLimit(const Operand &)> limitOf);

} // namespace memopt::ir
