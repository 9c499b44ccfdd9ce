/// \file
/// Moves a sharded step's collectives to where they overlap its calls, and gathers chunks again for backward.
#pragma once

#include "solver/Plan.h"

namespace memopt::solver {

struct CollectiveChoice {
  /// The share of the gathered bytes that are dropped after the forward pass. Those that it is done with
  /// first.
  double resharded = 0;
  /// A gather starts this many gathers ahead of its use, and a reduction has this many more to finish in.
  int depth = 0;
};

/// `sequence` has no updates yet. If the problem has an order of collectives, that overrules `resharded`: any
/// order works in which the first gathers precede all else, because a chunk that comes too late for a call is
/// still there from the forward pass.
void scheduleCollectives(const Problem &problem, const CollectiveChoice &choice, Sequence &sequence);

} // namespace memopt::solver
