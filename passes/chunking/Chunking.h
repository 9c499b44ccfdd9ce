/// \file
/// Moves a graph's parameters into their chunks, and spells out the update over them.
#pragma once

#include "ir/ChunkLayout.h"
#include "support/Machine.h"

namespace memopt::passes {

struct UpdateOptions {
  bool needsStats = false;    ///< Clipping or loss scaling: no update may start before backward ends.
  bool accumulate = false;    ///< Gradients are summed over several runs, in a wide type.
  bool wideReduction = false; ///< Gradients are summed over the ranks in that type.
};

/// Makes parameters views of their chunks, and turns each `memopt.gradient` into collect, finish and update
/// calls, timed for `machine`.
void applyChunks(ir::Graph &graph, const ir::ChunkLayout &layout, const UpdateOptions &options,
                 const Machine &machine);

/// Takes the launch out of the time of each small collect or update that can join its predecessor's kernel.
void priceSharedKernels(ir::Graph &graph, const Machine &machine);

} // namespace memopt::passes
