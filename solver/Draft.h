/// \file
/// From a strategy, which is a handful of numbers, to a priced schedule, and from that to a packed plan.
#pragma once

#include "solver/Collectives.h"
#include "solver/Eviction.h"
#include "solver/Recompute.h"
#include "solver/packer/Packer.h"

namespace memopt::solver {

struct Strategy {
  PlacementChoice placement;
  RecomputeChoice recompute;
  CollectiveChoice collectives;
  double slack = 0; ///< As a share of the room for stays.
  bool stateFirst = false;
  double carried = 0; ///< The share of the room for stays that carried weights may fill.
  Bytes margin;       ///< Left unused, for the packer's waste.
  Bytes copyMargin;   ///< Further room that calls may use but copies in flight may not.
};

/// A plan without offsets.
struct Draft {
  Placement placement;
  Sequence sequence;
  std::vector<Stay> stays;
  Bytes shortfall; ///< By how much its largest step exceeds the budget. If that is above 0, it has no time.
  Bytes host, staging; ///< See `Problem::stagesState`.
  Bytes pageTables;    ///< What `host` takes of the budget, as far as its largest step leaves room.
  Seconds time{0};
  Seconds linkTime{0}; ///< Of all copies and collectives, one after the other.
};

class Drafter {
public:
  explicit Drafter(const Problem &problem)
      : problem(problem), placer(problem), carrier(problem), recomputer(problem),
        sharded(problem.hasCollectives()) {}

  Bytes stateBytes() const { return placer.stateBytes(); }
  Bytes savedBytes() const { return recomputer.savedBytes(); }
  bool canCarry() const { return carrier.hasCandidates(); }

  Draft draft(const Strategy &strategy);

  /// All state is resident unless the residents are given, nothing is replayed or evicted whatever the
  /// budget, and no stay is longer than its uses. Has no time.
  Draft draftUnlimited();

private:
  Draft arrange(const Strategy &strategy);

  const Problem &problem;
  Placer placer;
  Carrier carrier;
  Recomputer recomputer;
  bool sharded;
};

/// One block per stay.
std::vector<Block> blocksOf(const Draft &draft);

/// `packing` places the blocks of `draft`, above its residents.
Plan finish(Draft draft, const Packing &packing);

} // namespace memopt::solver
