/// \file
/// Small rewrites of a logical graph. See docs/internals/passes.md. Each leaves the calls that it changes
/// unmeasured (ir/Editing.h), and passes/Passes.cpp marks those that can change a result.
#pragma once

#include "ir/Graph.h"

namespace memopt::passes {

/// Removes calls whose results nothing reads, and then unused buffers. A random call stays, because it
/// advances the generator; so does a builtin, and a write to state or to an output.
void eliminateDeadCode(ir::Graph &graph);

/// The small buffers that hold the same in every step, and that a call which does not reads. With `exact`,
/// only those that every device computes alike.
std::vector<ir::BufferId> findConstants(const ir::Graph &graph, bool exact);

/// Notes `constant` on the calls that make those buffers.
void noteConstants(ir::Graph &graph);

/// Turns each buffer into the constant of that name, and removes the calls that made it.
void replaceByConstants(ir::Graph &graph, const std::map<ir::BufferId, std::string> &names);

/// Of two calls of one phase that make the same from the same, removes the second.
void eliminateCommonSubexpressions(ir::Graph &graph);

/// Removes copies whose source can stand in for them, and casts that only pass through a wider type.
void elideCopies(ir::Graph &graph);

/// Removes fills under a mask that is provably false, as where a router looks among its choices for an expert
/// beyond the last.
void dropEmptyMasks(ir::Graph &graph);

/// Where rows are scattered into zeros by a permutation, as in the backward of a router, gathers them by its
/// inverse instead. Only the sign of a zero can differ.
void invertPermutations(ir::Graph &graph);

/// Has a negative log-likelihood over many classes first pick each row's own. That part can be fused with the
/// softmax, so that the logarithms are never stored.
void pickClasses(ir::Graph &graph);

/// Has a matrix product scale its result and add it to a sum, in place of calls that do only that.
void foldIntoProducts(ir::Graph &graph);

/// Has large 16-bit products with an odd side, such as a vocabulary, work on copies that are padded with
/// zeros. A GPU is several times faster if rows are multiples of 16 bytes.
void alignProducts(ir::Graph &graph);

/// Gives an external kernel a copy of each activation that it overwrites in the backward pass. The solver can
/// then recompute that activation, and what the forward pass has made from it.
void copyOverwritten(ir::Graph &graph);

/// Has a pointwise call overwrite its first operand where neither a later call nor a replay could miss it.
void writeInPlace(ir::Graph &graph);

/// After chunking: has a gradient made in its chunk, so that `memopt.collect` has nothing to move. The small
/// collects of one chunk that this leaves then stand together.
void writeGradientsDirectly(ir::Graph &graph);

} // namespace memopt::passes
