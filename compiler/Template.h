/// \file
/// A step after the passes, with a formula for each of its numbers. Given only the forward pass of a new
/// shape, it makes what backward and the passes would. See docs/internals/solver.md.
#pragma once

#include "compiler/Constants.h"
#include "compiler/StepKind.h"
#include "frontend/capture/Capture.h"
#include "passes/tiling/Tiling.h"
#include "support/AffineModel.h"

#include <list>

namespace memopt::compiler {

/// A step that the passes have rewritten.
struct Lowered {
  frontend::Captured captured; ///< Its graph is the chunked logical graph.
  passes::TileCounts tiles;
  std::vector<passes::TileGrid> grids;
  ConstantOrigins origins;
  ConstantHandles constants;
};

class Templates {
public:
  /// `step` has the outlines of its recording.
  void learn(Lowered step, const StepKind &kind);

  /// Offers `accept` what each template with these tile counts makes of `forward`, until it returns true.
  /// Fused calls are unmeasured, no call has a workspace, and `captured.constants` are still to be put in the
  /// store.
  bool instantiate(const frontend::StepSoFar &forward, const StepKind &kind, passes::TileCounts tiles,
                   llvm::function_ref<bool(Lowered)> accept);

  bool empty() const { return templates.empty(); }
  void keepLastUsed(size_t count) {
    while (templates.size() > count)
      templates.pop_back();
  }
  void clear() { templates.clear(); }

private:
  struct Template {
    /// Of `step`, only what the forward pass settles is looked at.
    bool serves(const frontend::Captured &step, const StepKind &wanted) const;
    std::optional<Lowered> instantiate(const frontend::StepSoFar &forward) const;

    uint64_t forwardStructure, backwardStructure, structure;
    StepKind kind;
    Lowered sample;
    AffineModel toGrids, toStep;
  };

  std::list<Template> templates; ///< The last used is first.
};

} // namespace memopt::compiler
