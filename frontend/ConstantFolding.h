/// \file
/// Computes, on the host, a value of a graph under construction that no batch or weight can change.
#pragma once

#include "runtime/Store.h"

namespace memopt::frontend {

/// The value that `view` has after the graph's last node. Empty if it depends on an input, on state or on
/// random numbers, or if the host cannot compute it in a modest amount of memory.
std::optional<at::Tensor> foldConstant(const ir::Graph &graph,
                                       const std::vector<runtime::StateTensor> &constants,
                                       const ir::Operand &view);

} // namespace memopt::frontend
