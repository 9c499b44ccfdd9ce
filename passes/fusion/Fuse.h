/// \file
/// Replaces groups of pointwise calls and row reductions by calls of `fused.run`. See
/// docs/internals/passes.md.
#pragma once

#include "ir/Graph.h"

namespace memopt::passes {

/// `graph` is logical. A fused call gets a time in proportion to its traffic and no workspace, until it is
/// profiled. Nothing that is decided depends on times.
void fuse(ir::Graph &graph);

} // namespace memopt::passes
