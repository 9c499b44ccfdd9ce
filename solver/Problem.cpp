#include "solver/Problem.h"

#include "support/Ranges.h"

#include <algorithm>

namespace memopt::solver {

llvm::iota_range<BufferIndex> partsOf(const std::vector<Buffer> &buffers, BufferIndex buffer) {
  BufferIndex first = buffer, end = buffer + 1;
  while (buffers[first].continues)
    --first;
  while (end < std::ssize(buffers) && buffers[end].continues)
    ++end;
  return llvm::seq(first, end);
}

Bytes Problem::roomOfWhole(BufferIndex part) const {
  return sumOf(partsOf(buffers, part), [&](BufferIndex each) { return room(each); });
}

Bytes Problem::ownRoom(CallIndex call) const {
  return sumOf(calls[call].uses, [&](const Use &use) { return room(use.buffer); });
}

LargestCall Problem::largestCall() const {
  LargestCall largest;
  for (CallIndex call = 0; call < updateBegin; ++call)
    if (const Bytes own = ownRoom(call); largest.call < 0 || own > largest.room)
      largest = {call, own};
  return largest;
}

bool Problem::hasCollectives() const {
  return std::ranges::any_of(calls, [](const Call &call) { return call.collective != Collective::None; });
}

bool Problem::needsStats() const {
  for (size_t call = updateBegin; call < calls.size(); ++call)
    for (const Use &use : calls[call].uses)
      if (buffers[use.buffer].lifetime == Lifetime::Output)
        return true;
  return false;
}

} // namespace memopt::solver
