/// \file
/// From a chunked logical graph to a verified plan, and what can be said about either without running it.
#pragma once

#include "ir/Carry.h"
#include "memopt/basics.h"
#include "support/Machine.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/Error.h>

#include <functional>

namespace memopt::passes {

/// Decisions that are not the solver's. Each share is from 0 to 1, by size.
struct Constraints {
  std::optional<double> reshardedShare;        ///< Of the gathered chunks: those that backward gathers again.
  std::optional<double> offloadedWeightsShare; ///< Of the weights: those that are not resident.
  std::optional<double> offloadedStateShare;   ///< The same for the optimizer's state.
  /// The `collectiveOrder` of the plan that another rank follows.
  std::optional<std::vector<int32_t>> collectiveOrder;
  /// The `deferredUpdates` of a plan that this one alternates with. Each can then make those that the other
  /// has left.
  std::optional<std::vector<ir::NodeId>> deferredUpdates;
};

/// Their labels, in ascending order.
std::vector<ir::NodeId> deferredUpdates(const ir::Graph &planned);

/// The tags of a plan's gathers and reductions, in its order. A chunk that is gathered again appears twice.
std::vector<int32_t> collectiveOrder(const ir::Graph &planned);

struct PlanRequest {
  Bytes budget;
  std::optional<Bytes> hostBudget; ///< Bounds `Summary::host`.
  bool stagesState = false;        ///< It bounds that and `Summary::staging` together.
  Bytes pinnedBefore; ///< The largest `Summary::host` of the model's earlier plans. See `pageTablesFor`.
  Machine machine;
  bool overlap = true; ///< False is the `sync` solver: copies and updates block the compute lane.
  Recompute recomputation = Recompute::Auto;
  /// Runs of the graph per update. Deferred updates run in the first, other updates in the last, and
  /// optimizer state is only copied in the run that updates it.
  int accumulate = 1;
  /// If set, exactly these buffers are resident, at these offsets, so that the plan can alternate with
  /// another. They are matched by role and name; those that the graph lacks are added to it.
  std::optional<std::vector<ir::Buffer>> residents;
  /// With given residents, the weights that the plan may carry, so that it can take them over from the other.
  ir::CarryOffsets carryOffsets;
  Constraints constraints;
  std::function<void()> checkInterrupt; ///< If set, the search calls it often. It may throw.
  /// By name, the chunks that are compressed on the host if they stream, and how much smaller that makes
  /// them.
  std::map<std::string, Bytes> savings;

  Bytes savingOf(const ir::Buffer &buffer) const {
    const auto found = buffer.role == ir::Role::Parameter && !buffer.onDisk && !buffer.part
                           ? savings.find(buffer.name)
                           : savings.end();
    return found == savings.end() ? Bytes{} : found->second;
  }
};

struct Footprint {
  Bytes resident; ///< The smallest budget in which nothing is moved or recomputed.
  Bytes minimum;  ///< The smallest budget. Depends on no time or rate, and `plan` never fails from here up.
  std::string limitingOp, limitingModule; ///< The call that sets the minimum.
};

Footprint footprint(const ir::Graph &logical);

/// Fails below the minimum budget, or if the host budget or the given residents leave no plan.
llvm::Expected<ir::Graph> plan(const ir::Graph &logical, const PlanRequest &request);

struct Summary {
  Seconds time{0};             ///< Of one update, with all its runs.
  std::vector<ir::Span> spans; ///< Each call and copy of one run in which all nodes are active.
  Bytes arena, livePeak;
  Bytes host;    ///< The buffers that have a host copy at any time.
  Bytes staging; ///< The largest buffer that is resident or on the disk. The host reads it through a block.
  Bytes toDevice, toHost; ///< Per update.
  Bytes fromDisk, toDisk; ///< Of those.
  Seconds recomputeTime{0};
  Bytes recomputed, offloaded;                     ///< Activations and temporaries.
  Bytes stateResident, stateStreamed, stateOnHost; ///< Optimizer state, by where it is updated.
  std::map<ir::Role, Bytes> atPeak;                ///< Sums to `livePeak`.
  Bytes gatheredAtPeak, unreducedAtPeak;           ///< Of its activations and its temporaries: whole chunks.
  Bytes gathered, reduced; ///< The whole chunks that pass through collectives, per update.
};

/// Simulates a planned graph as the runtime will run it.
Summary summarize(const ir::Graph &planned, const PlanRequest &request);

struct LowerBound {
  Seconds time{0};
  std::string resource; ///< What binds, in a few words for the user.
};

/// No plan of `logical` within the request's budget is faster in the simulator.
LowerBound lowerBound(const ir::Graph &logical, const PlanRequest &request);

struct SweepPoint {
  Bytes budget;
  Seconds time;
  LowerBound bound;
};

/// One point per budget that has a plan, by rising budget. The times never rise.
std::vector<SweepPoint> sweep(const ir::Graph &logical, PlanRequest request, llvm::ArrayRef<Bytes> budgets);

} // namespace memopt::passes
