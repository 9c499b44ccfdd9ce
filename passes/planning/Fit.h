/// \file
/// Runs a step within the plan of a larger one that makes the same calls. See docs/internals/solver.md.
///
/// A plan's order, copies and waits concern whole buffers, so they stay right when each buffer shrinks in
/// place.
#pragma once

#include "ir/Graph.h"

namespace memopt::passes {

/// For each buffer of one graph, the buffer in its place in another; -1 for workspaces and unused buffers.
using BufferMap = std::vector<ir::BufferId>;

/// Empty unless the two logical graphs differ only in sizes, workspaces, constants and scalar arguments.
std::optional<BufferMap> matchBuffers(const ir::Graph &graph, const ir::Graph &other);

/// Whether no buffer of `graph` is larger than the nominal size of its match.
bool isWithin(const ir::Graph &graph, const ir::Graph &larger, const BufferMap &match);

/// Whether `larger` starts with the operators of the first `calls` of `graph`, and has room for their
/// buffers.
bool startsWithin(const ir::Graph &graph, size_t calls, const ir::Graph &larger);

/// Gives each buffer the nominal size of its match, so that passes rewrite `graph` as they did `larger`.
void adoptNominalSizes(ir::Graph &graph, const ir::Graph &larger, const BufferMap &match);

/// Sets the `growth` of each buffer to `factor`, or to 1 if its match in `other` has the same size. One that
/// differs by more than the others, as a square mask does, gets a power of `factor`, up to `mostPower`.
void expectGrowth(ir::Graph &graph, const ir::Graph &other, const BufferMap &match, double factor,
                  double mostPower);

/// Makes each buffer as large as its nominal size. Those of the step that have no `growth` grow by `factor`.
void addHeadroom(ir::Graph &graph, double factor);

/// A graph to solve for batches of up to `factor` times the `batchBytes` of `logical`, which fits into
/// `larger`. Its calls take their workspaces from that, and their times in proportion.
ir::Graph withRoomToGrow(ir::Graph logical, const ir::Graph &larger, double factor);

/// The nominal sizes of the buffers that depend on the batch, together.
Bytes batchBytes(const ir::Graph &graph);

/// `planned`, which is a plan of `larger`, with the calls and sizes of `logical`. Empty if that does not fit.
/// `arena` is the size of the plan's, and may be raised within its budget.
std::optional<ir::Graph> fitPlan(const ir::Graph &logical, const ir::Graph &larger, const ir::Graph &planned,
                                 Bytes &arena);

} // namespace memopt::passes
