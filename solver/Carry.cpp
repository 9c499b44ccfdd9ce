#include "solver/Carry.h"

#include "solver/LoadProfile.h"

#include <llvm/ADT/STLExtras.h>

#include <utility>

namespace memopt::solver {

Carrier::Carrier(const Problem &problem) : problem(problem) {
  if (!problem.overlap || problem.hasCollectives() || problem.offloadedWeights)
    return;
  std::vector<bool> isListed(problem.buffers.size()), isWritten = isListed, inBackward = isListed;
  for (CallIndex call = 0; call < std::ssize(problem.calls); ++call)
    for (const Use &use : problem.calls[call].uses) {
      isWritten[use.buffer] = isWritten[use.buffer] || use.writes;
      inBackward[use.buffer] = call >= problem.backwardBegin;
      if (call < problem.backwardBegin && problem.buffers[use.buffer].weights && !isListed[use.buffer])
        candidates.push_back(use.buffer);
      isListed[use.buffer] = true;
    }
  // One that only the forward pass reads would stay throughout, and is better off resident.
  std::erase_if(candidates, [&](BufferIndex buffer) {
    return isWritten[buffer] || problem.room(buffer) == Bytes{} ||
           partsOf(problem.buffers, buffer).size() > 1 ||
           (problem.residents ? !problem.carryOffsets.contains(buffer) : !inBackward[buffer]);
  });
  if (problem.residents)
    std::ranges::sort(candidates, {}, [&](BufferIndex buffer) { return problem.carryOffsets.at(buffer); });
}

Carried Carrier::choose(const Placement &placement, const Sequence &sequence, Bytes limit) const {
  if (candidates.empty() || limit <= Bytes{})
    return {};
  const Position length = sequence.length();
  std::vector<Position> first(sequence.buffers.size(), length), last(sequence.buffers.size());
  std::vector<Bytes> loads(length);
  for (Position at = 0; at < length; ++at)
    for (const Use &use : sequence.usesOf(sequence.steps[at])) {
      first[use.buffer] = std::min(first[use.buffer], at);
      last[use.buffer] = at;
      if (!placement.isResident(use.buffer))
        loads[at] += aligned(sequence.buffers[use.buffer].size);
    }

  LoadProfile profile(loads);
  std::vector<BufferIndex> chosen;
  Bytes total;
  for (BufferIndex buffer : candidates) {
    if (placement.isResident(buffer))
      continue;
    const Bytes room = problem.room(buffer);
    // One of the given offsets that this step does not use leaves a hole.
    const Bytes top =
        (problem.residents ? problem.carryOffsets.at(buffer) - placement.residents.end : total) + room;
    if (top > limit || profile.firstAbove(0, first[buffer], limit - room) < first[buffer] ||
        profile.firstAbove(last[buffer] + 1, length, limit - room) < length)
      break;
    profile.add(0, first[buffer], room);
    profile.add(last[buffer] + 1, length, room);
    chosen.push_back(buffer);
    total += room;
  }

  // What is needed first lies on top. It leaves first and comes back last, so the free room stays in one
  // piece.
  Carried carried(chosen.empty() ? 0 : sequence.buffers.size());
  for (BufferIndex buffer : chosen)
    carried[buffer] = problem.residents ? problem.carryOffsets.at(buffer) - placement.residents.end
                                        : total -= problem.room(buffer);
  return carried;
}

} // namespace memopt::solver
