/// \file
/// The constants of a step: those that the model has, and those that are folded from its calls.
#pragma once

#include "runtime/state/Store.h"

#include <llvm/ADT/ArrayRef.h>

namespace memopt::compiler {

/// Where a captured step has a constant's value.
struct ConstantOrigin {
  bool isFolded;
  int64_t index; ///< Of the call that first writes it or, if it is not folded, among the step's constants.
};

/// By name, which follows from the value. So one constant can have several.
using ConstantOrigins = std::map<std::string, std::vector<ConstantOrigin>>;

/// While these live, the store has the constants of their names.
using ConstantHandles = std::map<std::string, std::shared_ptr<void>>;

ConstantHandles addConstants(runtime::Store &store, llvm::ArrayRef<runtime::StateTensor> constants);

/// Points each constant at its buffer, which passes renumber, and drops those that have none.
void matchConstants(const ir::Graph &graph, std::vector<runtime::StateTensor> &constants);

/// Computes those of the buffers `ids` that it can, adds them to `constants`, and returns their names there.
std::map<ir::BufferId, std::string> foldInto(std::vector<runtime::StateTensor> &constants,
                                             const ir::Graph &graph, llvm::ArrayRef<ir::BufferId> ids);

} // namespace memopt::compiler
