/// \file
/// What, besides the inputs, decides how a step is captured and planned.
#pragma once

#include "frontend/Step.h"
#include "memopt/options.h"
#include "passes/chunking/Chunking.h"
#include "passes/planning/Planner.h"

namespace memopt::compiler {

enum class Purpose : uint8_t {
  Train,
  Loss,    ///< Forward and the user's loss, without gradients.
  Forward, ///< Forward alone.
  Loop,    ///< Training, with the loss computed by the caller between forward and backward.
};

struct StepKind {
  frontend::StepOptions how;
  passes::UpdateOptions update;
  int runs = 1; ///< Per update.
  passes::Constraints constraints;
  bool ownResidents = false;  ///< Choose them afresh, even if another plan has.
  bool addsResidents = false; ///< No training plan has chosen them, so its weights may join them if all fit.
};

/// `options` are resolved.
StepKind kindOf(Purpose purpose, const Options &options);

/// What the example inputs are planned for.
Purpose purposeOf(const Options &options);

std::optional<ir::DType> ampType(Amp amp);

} // namespace memopt::compiler
