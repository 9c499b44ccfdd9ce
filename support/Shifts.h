/// \file
/// Orders the copies that take buffers from one layout of the arena to another, without going through the
/// host.
#pragma once

#include "support/Units.h"

#include <llvm/ADT/ArrayRef.h>

#include <optional>
#include <vector>

namespace memopt {

struct Shift {
  Bytes from, to, size;
};

struct ShiftStep {
  size_t index;            ///< Of the buffer.
  std::optional<Bytes> to; ///< Empty if the arena has no room to set it aside, so that it must leave.
};

/// No step overwrites a buffer, or the range that it copies from. All of the arena from `spare` up to `end`
/// is free once the buffers have arrived, and serves to set some aside until then.
std::vector<ShiftStep> orderShifts(llvm::ArrayRef<Shift> shifts, Bytes spare, Bytes end);

} // namespace memopt
