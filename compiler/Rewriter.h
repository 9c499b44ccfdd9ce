/// \file
/// From a captured step to chunked logical graphs. It runs the passes of passes/Passes.cpp, lets them measure
/// calls on the device, and chooses the tile counts that are worth planning. See docs/internals/passes.md.
#pragma once

#include "compiler/Constants.h"
#include "compiler/StepKind.h"
#include "frontend/capture/Capture.h"
#include "passes/Pass.h"
#include "passes/tiling/Tiling.h"

namespace memopt::compiler {

struct Variant {
  passes::TileCounts tiles;
  ir::Graph graph;
  passes::Footprint footprint;
};

/// Makes each variant when it is first asked for, so the profiler must keep its scratch range and the device
/// stay active while this lives. Only the choice among the variants depends on a budget.
class Rewriter {
public:
  struct Context {
    frontend::Profiler &profiler;
    runtime::Store &store; ///< Has its layout.
    const Options &options;
    const Machine &machine;
    const StepKind &kind;
    double headroom = 1; ///< If above 1, the variants get room for a batch that much larger.
  };

  Rewriter(frontend::Captured captured, const Context &context);
  Rewriter(const Rewriter &) = delete;
  Rewriter &operator=(const Rewriter &) = delete;

  /// The untiled variant if the step has none with that many tiles.
  const Variant &variant(passes::TileCounts tiles);

  /// The one that sets the smallest budget. In a long graph, cutting attention or experts takes seconds, so
  /// that is tried only if the budget demands it.
  const Variant &smallest();

  /// Its footprint, for a budget that is too small. Calls that the profiler has passed over as too large for
  /// that budget are run now, since the smallest budget must hold their workspace too.
  passes::Footprint exactFootprint();

  /// Those worth planning in `budget`, by rising tile count. All of them fit, and there is one if any does.
  std::vector<const Variant *> candidates(Bytes budget);

  /// The graph alone, with no headroom. Empty if a kernel refuses its tiles.
  std::optional<ir::Graph> lower(passes::TileCounts tiles);

  /// Those of the graph that was lowered last.
  const std::vector<passes::TileGrid> &grids() const { return passContext.grids; }

  ConstantHandles constants;
  ConstantOrigins origins;

private:
  /// The chains of the first round or of the later ones, and the counts above 1 to try for them.
  struct Round {
    std::vector<passes::RowChain> chains;
    std::vector<int> counts;

    int finest() const { return counts.empty() ? 1 : counts.back(); }
    Bytes widest() const;
  };

  /// The step before its chains are tiled, with its attention whole or cut.
  struct Stage {
    ir::Graph graph;
    bool cutsAttention = false;
    std::optional<Round> first, later;
  };

  /// Null if there is no attention to cut.
  Stage *splitStage();
  const Round &firstRound(Stage &stage) const;
  const Round &laterRounds(Stage &stage) const;
  Bytes largestCallBesideFirstRound(Stage &stage) const;
  /// Of experts, among those that may be cut. 0 if there is none.
  Bytes largestStack(bool ifTrained = false) const;
  bool isWorthImproving(const Variant &best) const;
  const Variant &smallestWith(bool cutsExperts);
  const Variant &smallestOf(Stage &stage, bool cutsExperts);
  const Variant *fewestThatFit(Stage &stage, passes::TileCounts least, Bytes budget);
  bool measure(ir::Graph &graph) const;

  Context context;
  passes::PassContext passContext;
  Stage whole;
  std::optional<Stage> split; ///< Not `cutsAttention` if that has been tried in vain.
  std::map<passes::TileCounts, std::optional<Variant>> variants;
};

} // namespace memopt::compiler
