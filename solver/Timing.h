/// \file
/// Lengthens stays so that their copies run behind other work.
#pragma once

#include "solver/Eviction.h"

namespace memopt::solver {

/// Begins each prefetched stay early enough and ends each offloaded one late enough, as far as `limit`
/// allows. Returns the simulated time of one update.
Seconds timeStays(const Problem &problem, const Sequence &sequence, std::vector<Stay> &stays, Bytes limit);

/// The simulated time of one update with stays that are already timed.
Seconds timeOf(const Problem &problem, const Sequence &sequence, llvm::ArrayRef<Stay> stays, Bytes limit);

/// Begins prefetches as early as they could run in `faster`, the same problem on a faster link, if the room
/// allows. Stays that are timed for a slow link would hold a fast one to that pace.
void advancePrefetches(const Problem &faster, const Sequence &sequence, std::vector<Stay> &stays,
                       Bytes limit);

} // namespace memopt::solver
