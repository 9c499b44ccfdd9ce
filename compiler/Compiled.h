/// \file
/// What the compiler makes of one step.
#pragma once

#include "compiler/Constants.h"
#include "frontend/capture/Capture.h"
#include "passes/planning/Planner.h"
#include "passes/tiling/Tiling.h"

namespace memopt::compiler {

struct Compiled {
  /// Its graph is the chunked logical one. The cache keeps only the first plan's.
  frontend::Captured captured;
  ir::Graph planned;
  ConstantHandles constants;

  // If the step runs within the plan of a larger one, these are that plan's.
  passes::PlanRequest request;
  passes::Footprint footprint;
  passes::Summary summary;
  Bytes spill; ///< See `Executor::spillSize`.
  passes::TileCounts tiles;

  bool wasStored = false;
  /// Its backward pass is from a template, and has yet to be compared with a recording.
  bool guessesBackward = false;
  bool isRoomy = false;        ///< The plan is for a larger step, and moves tensors that this one need not.
  bool movedResidents = false; ///< Earlier plans expect other residents, and should not be used again.
  Seconds captureTime{0}, planTime{0};
  /// Of the first plan: the untiled and the most finely tiled graph, unless it is one of them.
  std::vector<ir::Graph> alternatives;
};

/// All but the graph, its constants and its outlines. `captured` stays as it is.
frontend::Captured withoutGraph(frontend::Captured &captured);

/// As `passes::sweep`, with the better of the plan's graph and its alternatives at each budget.
std::vector<passes::SweepPoint> sweep(const Compiled &compiled, llvm::ArrayRef<Bytes> budgets);

} // namespace memopt::compiler
