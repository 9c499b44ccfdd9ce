/// \file
/// One step of a model as the solver sees it: sizes, times and who uses what.
#pragma once

#include "memopt/basics.h"
#include "support/Machine.h"

#include <llvm/ADT/Sequence.h>
#include <llvm/ADT/SmallVector.h>

#include <functional>
#include <map>
#include <optional>
#include <vector>

namespace memopt::solver {

using BufferIndex = int32_t;
using CallIndex = int32_t;

inline double ratio(Bytes part, Bytes whole) {
  return whole.count == 0 ? 0 : static_cast<double>(part.count) / static_cast<double>(whole.count);
}

enum class Lifetime : uint8_t {
  Step,   ///< Made and used within one step.
  State,  ///< Outlives the step, in the arena or on the host.
  Input,  ///< Starts each step on the host.
  Output, ///< Ends each step on the host.
};

struct Buffer {
  Bytes size;
  Lifetime lifetime = Lifetime::Step;
  bool optimizerState = false; ///< Copied only in the run that updates it.
  bool weights = false;
  bool onDisk = false; ///< Its copies start or end in a file, and take no host memory.
  Bytes saving; ///< It is compressed: a prefetch copies this much less, and its next reader expands it first.
  bool sharesSpill = false; ///< Its host memory serves others before its first use and after its last.
  bool continues = false; ///< It and the buffer before it are parts of one whole, and share that one's home.
};

/// All parts of the whole that `buffer` belongs to, which may be just that one.
llvm::iota_range<BufferIndex> partsOf(const std::vector<Buffer> &buffers, BufferIndex buffer);

/// All that one call does to one buffer.
struct Use {
  BufferIndex buffer = 0;
  bool reads = false, writes = false;
  bool effect = false; ///< A write that a replay sends to scratch memory instead.
};

enum class Collective : uint8_t {
  None,
  Gather, ///< Reads a shard, and makes the whole chunk from it.
  Reduce, ///< Sums its one buffer in place. Each later reader of that has it as its first use.
  Fixed,  ///< Stays where it stands.
};

struct Call {
  Seconds time{0};                ///< On the device.
  llvm::SmallVector<Use, 6> uses; ///< One per buffer.
  bool repeatable = true;         ///< False rules a replay out, whatever the uses allow.
  Bytes traffic;                  ///< Prices an update on the host.
  bool needsAllGradients = false; ///< Needs every gradient.
  Collective collective = Collective::None;
  int32_t tag = -1;    ///< Names a gather or a reduction on all ranks.
  Seconds transfer{0}; ///< On the collective lane.
};

/// The updates of one buffer of weights. They run in one place, in this order.
struct Chunk {
  std::vector<CallIndex> updates;
  std::optional<bool> deferred; ///< If set, the solver does not choose that.
};

/// Resident buffers and their ranges.
struct Residents {
  std::vector<std::optional<Bytes>> offsets; ///< Per buffer.
  Bytes end;                                 ///< The rest of the arena starts here.
};

struct LargestCall {
  CallIndex call = -1;
  Bytes room;
};

struct Problem {
  std::vector<Buffer> buffers;
  std::vector<Call> calls; ///< Forward, then backward, then the updates of `chunks`.
  CallIndex backwardBegin = 0, updateBegin = 0;
  std::vector<Chunk> chunks;

  Machine machine;
  Bytes budget;
  std::optional<Bytes> hostBudget;
  bool stagesState = false; ///< That must also hold the largest buffer that is resident or on the disk.
  Bytes pinnedBefore; ///< By earlier plans. Its page tables take their room even if this plan needs less.
  bool overlap = true;
  Recompute recomputation = Recompute::Auto;
  int accumulate = 1;
  std::optional<Residents> residents; ///< If set, the solver does not choose them.
  /// With given residents, only these weights may be carried, at these offsets above them. See Carry.h.
  std::map<BufferIndex, Bytes> carryOffsets;
  /// Shares that are not the solver's to choose: see `CollectiveChoice`, and of the state that is not
  /// resident.
  std::optional<double> resharded, offloadedWeights, offloadedState;
  std::optional<std::vector<int32_t>> collectiveOrder; ///< By tag. A gather's second place is its replay.
  std::function<void()> checkInterrupt; ///< If set, it is called before each draft. It may throw.

  /// The room that `buffer` takes in the arena.
  Bytes room(BufferIndex buffer) const { return aligned(buffers[buffer].size); }
  Bytes roomOfWhole(BufferIndex part) const;

  /// The room that the buffers of one call take together.
  Bytes ownRoom(CallIndex call) const;

  /// Updates aside, which the host can run. Its room is the smallest budget.
  LargestCall largestCall() const;

  /// Whether updates read a result of the whole backward pass.
  bool needsStats() const;

  bool hasCollectives() const;
};

} // namespace memopt::solver
