/// \file
/// Which kernels of a step assert something of their operands' values. On a GPU a failed assertion ends the
/// process, so such a step must not start before the model's own code has had its say on the inputs.
#pragma once

#include "ir/Graph.h"

namespace memopt::ir {

/// Whether a kernel may refuse inputs whose every element lies in a range that has been right before. That is
/// so if it checks how many there are of something, or takes an index that several elements add up to.
bool checksMoreThanRanges(const Graph &graph);

/// Whether the value of a floating-point input can reach a kernel that asserts a range.
bool checksReals(const Graph &graph);

} // namespace memopt::ir
