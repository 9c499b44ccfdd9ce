/// \file
/// Decides, for each gap between two uses of a buffer, whether the buffer keeps its place in the arena.
#pragma once

#include "solver/Carry.h"

namespace memopt::solver {

/// A stretch of steps through which a buffer that is not resident lies in the arena.
struct Stay {
  BufferIndex buffer = 0;
  Bytes room;
  Position first = 0, last = 0; ///< Its first and last uses.
  Position begin = 0, end = 0;  ///< The half-open range that it holds its room for, at least those.
  Position offloadAt = -1;      ///< Just after its last write, if the host needs that version.
  bool prefetched = false;
  int32_t previous = -1, next = -1; ///< The same buffer's other stays.
  std::optional<Bytes> offset;      ///< Set for the first and the last stay of a carried weight.

  /// Its data is there when the step begins. The plan still has a prefetch, for a run that follows no other.
  bool isCarriedIn() const { return offset && previous < 0; }
  bool offloaded() const { return offloadAt >= 0; }
};

struct EvictionChoice {
  /// The room for stays. A step that alone needs more shares no stay with its neighbours, so that its
  /// buffers pack with no waste.
  Bytes limit;
  Bytes slack;             ///< Kept free for copies in flight, where long gaps allow.
  bool stateFirst = false; ///< Across the turn to backward, state leaves before activations do.
};

/// The stays in order of first use, each as short as its uses allow, except that those of a carried weight
/// reach the ends of the step.
std::vector<Stay> chooseStays(const Problem &problem, const Placement &placement, const Sequence &sequence,
                              const EvictionChoice &choice, const Carried &carried = {});

/// The room that the stays hold at each of `length` positions.
std::vector<Bytes> loadOf(llvm::ArrayRef<Stay> stays, Position length);

} // namespace memopt::solver
