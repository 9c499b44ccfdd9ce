/// \file
/// Chooses the weights that are in the arena at both ends of the step, without being resident. They need no
/// prefetch before their first use, and their room is free for activations between the passes.
#pragma once

#include "solver/Placement.h"
#include "solver/Plan.h"

namespace memopt::solver {

/// Per buffer, its offset above the residents if it is carried. Empty if none is.
using Carried = std::vector<std::optional<Bytes>>;

class Carrier {
public:
  explicit Carrier(const Problem &problem);

  bool hasCandidates() const { return !candidates.empty(); }

  /// Takes those that are used first, for as long as they fit within `limit` beside each step's own buffers.
  Carried choose(const Placement &placement, const Sequence &sequence, Bytes limit) const;

private:
  const Problem &problem;
  std::vector<BufferIndex> candidates; ///< By first use or, if the problem gives their offsets, by those.
};

} // namespace memopt::solver
