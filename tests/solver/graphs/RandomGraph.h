/// \file
/// Seeded steps with all that makes planning delicate: writes in place and to state, several results, random
/// draws, effects, workspaces, empty buffers, and frozen, reused and unused parameters.
#pragma once

#include "tests/solver/graphs/Builder.h"

namespace memopt::testing {

struct RandomGraphOptions {
  int forwardCalls = 30;
  bool trains = true;
  passes::UpdateOptions update;
  Seat seat;
  bool mostlyFrozen = false;
};

ir::Graph randomGraph(uint32_t seed, const RandomGraphOptions &options);

} // namespace memopt::testing
