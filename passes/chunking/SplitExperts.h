/// \file
/// Cuts stacks of experts along their first axis, so that their weights and gradients move and are updated
/// in parts, and never have to be on the device whole. See docs/internals/passes.md.
#pragma once

#include "ir/Graph.h"
#include "support/Machine.h"

namespace memopt::passes {

/// `graph` is chunked. Cuts each chunk that is one stack, and that only grouped products read. Leaves the new
/// products unmeasured, and returns whether there are any.
bool splitExperts(ir::Graph &graph, const Machine &machine);

} // namespace memopt::passes
