/// \file
/// Puts the replays and the updates among the calls of the forward and backward passes.
#pragma once

#include "solver/Placement.h"
#include "solver/Plan.h"
#include "solver/Recompute.h"

namespace memopt::solver {

/// The forward and backward passes. Each `recomputed` buffer is made again just before it is first needed.
Sequence sequenceCalls(const Problem &problem, const ReplayRules &rules, const std::vector<bool> &recomputed);

/// Adds each deferred update as late as it can run, and each other as early. The host gets all its deferred
/// updates at the very start, so that it never waits for the device.
void insertUpdates(const Problem &problem, const Placement &placement, Sequence &sequence);

} // namespace memopt::solver
