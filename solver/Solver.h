/// \file
/// The fastest plan that the search finds within a problem's budgets.
#pragma once

#include "solver/Plan.h"

#include <llvm/Support/Error.h>

namespace memopt::solver {

struct Footprint {
  Bytes resident; ///< From this budget up, only inputs and outputs are copied.
  Bytes minimum;  ///< From this budget up there is a plan, unless the host or the residents limit.
  CallIndex limitingCall = -1; ///< Its own buffers take `minimum`.
};

/// Ignores the budgets and the machine.
Footprint footprint(const Problem &problem);

/// Deterministic. The budget must be at least the minimum.
llvm::Expected<Plan> solve(const Problem &problem);

} // namespace memopt::solver
