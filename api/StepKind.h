/// \file
/// What, besides the inputs, decides how a step is captured and planned.
#pragma once

#include "frontend/Step.h"
#include "memopt/memopt.h"
#include "passes/Chunking.h"
#include "passes/Planner.h"

namespace memopt::api {

enum class Purpose : uint8_t {
  Train,
  Loss,    ///< Forward and the user's loss, without gradients.
  Forward, ///< Forward alone.
};

struct StepKind {
  frontend::StepOptions how;
  passes::UpdateOptions update;
  int runs = 1; ///< Per update.
  passes::Constraints constraints;
};

/// `options` are resolved.
StepKind kindOf(Purpose purpose, const Options &options);

std::optional<ir::DType> ampType(Amp amp);

} // namespace memopt::api
