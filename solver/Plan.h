/// \file
/// The solver's answer: what runs, in which order, and where each buffer is meanwhile.
#pragma once

#include "solver/Problem.h"
#include "support/Lane.h"

#include <llvm/ADT/ArrayRef.h>

namespace memopt::solver {

/// An index into `Sequence::steps`. As a point in time, it is the moment before that step.
using Position = int32_t;

/// One run of a call on the device.
struct Step {
  CallIndex call = 0;
  bool replay = false;
  bool deferred = false;            ///< An update that the previous step left to this one.
  int32_t firstUse = 0, endUse = 0; ///< In `Sequence::uses`, parallel to the call's own uses.
};

/// One update on the host.
struct HostStep {
  CallIndex call = 0;
  bool deferred = false;
  Position position = 0;
};

/// A buffer that a replay writes in place of `origin`.
struct Clone {
  BufferIndex origin = 0;
  bool scratch = false; ///< Absorbs an effect, and is never read.
};

/// The calls of a step in their final order, replays included.
struct Sequence {
  std::vector<Step> steps;
  std::vector<Use> uses;
  std::vector<HostStep> hostSteps; ///< By position.
  std::vector<Buffer> buffers;     ///< The problem's, then one per clone.
  std::vector<Clone> clones;
  Position backwardBegin = 0;

  Position length() const { return static_cast<Position>(steps.size()); }
  llvm::ArrayRef<Use> usesOf(const Step &step) const {
    return {uses.data() + step.firstUse, uses.data() + step.endUse};
  }
};

struct Action {
  enum class Kind : uint8_t { Run, RunOnHost, Alloc, Free, Prefetch, Offload };
  Kind kind = Kind::Run;
  int32_t index = 0; ///< Of a step, of a host step, or else of a buffer.
  Bytes offset;      ///< Alloc.
};

struct Plan {
  Sequence sequence;
  Residents residents;
  std::vector<Action> actions; ///< In the order in which they are enqueued.
  Bytes arena;
};

} // namespace memopt::solver
