/// \file
/// Spells a sequence and its stays out, as actions for the runtime and as tasks for the simulator.
#pragma once

#include "solver/Eviction.h"
#include "solver/Simulator.h"

namespace memopt::solver {

/// In the order of the plan. The index of an action on a buffer is that of its stay.
std::vector<Action> listActions(const Sequence &sequence, llvm::ArrayRef<Stay> stays);

struct Agenda {
  std::vector<Task> tasks;
  std::vector<TaskIndex> ofStep;                ///< Per step.
  std::vector<TaskIndex> ofPrefetch, ofOffload; ///< Per stay.
  /// Per stay, the position at which its room is wanted back. For an offloaded stay, that can be after its
  /// end: the room is only claimed, and the copy waited for, once the limit leaves no choice.
  std::vector<Position> claimedAt;
};

/// With no `limit`, tasks wait for their data but never for room.
Agenda listTasks(const Problem &problem, const Sequence &sequence, llvm::ArrayRef<Stay> stays,
                 std::optional<Bytes> limit);

} // namespace memopt::solver
