/// \file
/// Lengthens stays so that their copies run behind other work.
#pragma once

#include "solver/Eviction.h"

namespace memopt::solver {

/// Begins each prefetched stay early enough and ends each offloaded one late enough, as far as `limit`
/// allows. Returns the simulated time of one update.
Seconds timeStays(const Problem &problem, const Sequence &sequence, std::vector<Stay> &stays, Bytes limit);

} // namespace memopt::solver
