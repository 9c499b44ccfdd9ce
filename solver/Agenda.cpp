#include "solver/Agenda.h"

#include <numeric>
#include <queue>
#include <utility>

namespace memopt::solver {
namespace {

using Kind = Action::Kind;

/// What happens at one position, in this order.
enum Slot : uint8_t { OffloadSlot, HostSlot, FreeSlot, AllocSlot, StepSlot, SlotCount };

template <typename Visit>
void forEachAction(const Sequence &sequence, llvm::ArrayRef<Stay> stays, Visit visit) {
  for (int32_t index = 0; index < std::ssize(stays); ++index) {
    const Stay &stay = stays[index];
    visit(stay.begin, AllocSlot, Action{Kind::Alloc, index});
    if (stay.prefetched || stay.isCarriedIn())
      visit(stay.begin, AllocSlot, Action{Kind::Prefetch, index});
    if (stay.offloaded())
      visit(stay.offloadAt, OffloadSlot, Action{Kind::Offload, index});
    visit(stay.end, FreeSlot, Action{Kind::Free, index});
  }
  for (int32_t index = 0; index < std::ssize(sequence.hostSteps); ++index)
    visit(sequence.hostSteps[index].position, HostSlot, Action{Kind::RunOnHost, index});
  for (Position at = 0; at < sequence.length(); ++at)
    visit(at, StepSlot, Action{Kind::Run, at});
}

class TaskLister {
public:
  TaskLister(const Problem &problem, const Sequence &sequence, llvm::ArrayRef<Stay> stays,
             std::optional<Bytes> limit)
      : problem(problem), sequence(sequence), stays(stays), limit(limit), copies(sequence.buffers.size()) {
    agenda.tasks.reserve(sequence.steps.size() * 2);
    agenda.ofStep.reserve(sequence.steps.size());
    agenda.ofPrefetch.assign(stays.size(), kNoTask);
    agenda.ofOffload.assign(stays.size(), kNoTask);
    agenda.claimedAt.assign(stays.size(), sequence.length());
  }

  Agenda run() && {
    for (const Action &action : listActions(sequence, stays))
      switch (action.kind) {
      case Kind::Run:
        runStep(sequence.steps[action.index]);
        break;
      case Kind::RunOnHost:
        runOnHost(sequence.hostSteps[action.index]);
        break;
      case Kind::Alloc:
        allocate(action.index);
        break;
      case Kind::Free:
        release(action.index);
        break;
      case Kind::Prefetch:
        if (stays[action.index].prefetched)
          prefetch(action.index);
        break;
      case Kind::Offload:
        offload(action.index);
        break;
      }
    return std::move(agenda);
  }

private:
  /// The last task of each kind that touched a buffer.
  struct Copies {
    TaskIndex prefetch = kNoTask, offload = kNoTask, onHost = kNoTask, collective = kNoTask;
    int32_t stay = -1;
    Seconds expansion{0}; ///< What its next reader has to spend first.
  };

  Position now() const { return static_cast<Position>(agenda.ofStep.size()); }
  TaskIndex lastStep() const { return agenda.ofStep.empty() ? kNoTask : agenda.ofStep.back(); }
  Lane copyLane(Lane lane) const { return problem.overlap ? lane : Lane::Compute; }

  TaskIndex add(Task task) {
    if (!problem.overlap && task.lane == Lane::Compute)
      task.waitFor(Lane::Host, lastOnHost);
    agenda.tasks.push_back(task);
    return static_cast<TaskIndex>(agenda.tasks.size() - 1);
  }

  Runs runsOf(CallIndex call, bool deferred) const {
    return call < problem.updateBegin ? Runs::Every : deferred ? Runs::First : Runs::Last;
  }

  Runs runsOf(const Stay &stay) const {
    const Step &step = sequence.steps[stay.first];
    return sequence.buffers[stay.buffer].optimizerState ? runsOf(step.call, step.deferred) : Runs::Every;
  }

  void runStep(const Step &step) {
    Task task{Lane::Compute, runsOf(step.call, step.deferred), problem.calls[step.call].time};
    for (const Use &use : sequence.usesOf(step)) {
      task.alone += std::exchange(copies[use.buffer].expansion, Seconds(0));
      task.waitFor(copyLane(Lane::ToDevice), copies[use.buffer].prefetch);
      task.waitFor(copyLane(Lane::Collective), copies[use.buffer].collective);
    }
    task.waitFor(copyLane(Lane::ToHost), std::exchange(stepAwaits, kNoTask));
    if (problem.calls[step.call].collective == Collective::None)
      return agenda.ofStep.push_back(add(task));
    // The compute lane only marks the collective's place, and does not wait for what that waits for.
    agenda.ofStep.push_back(add({Lane::Compute}));
    task.lane = copyLane(Lane::Collective);
    task.alone = problem.calls[step.call].transfer;
    task.waitFor(Lane::Compute, lastStep());
    const TaskIndex collective = add(task);
    for (const Use &use : sequence.usesOf(step))
      copies[use.buffer].collective = collective;
  }

  void runOnHost(const HostStep &step) {
    const Call &call = problem.calls[step.call];
    Task task{Lane::Host, runsOf(step.call, step.deferred), call.traffic / problem.machine.hostUpdate};
    for (const Use &use : call.uses) {
      task.waitFor(copyLane(Lane::ToHost), copies[use.buffer].offload);
      if (use.writes)
        task.waitFor(copyLane(Lane::ToDevice), copies[use.buffer].prefetch);
    }
    lastOnHost = add(task);
    for (const Use &use : call.uses)
      copies[use.buffer].onHost = lastOnHost;
  }

  void prefetch(int32_t index) {
    const Stay &stay = stays[index];
    const Buffer &buffer = sequence.buffers[stay.buffer];
    Task task{copyLane(Lane::ToDevice), runsOf(stay),
              prefetchTime(problem.machine, buffer.size - buffer.saving, buffer.onDisk)};
    copies[stay.buffer].expansion = expansionTime(problem.machine, buffer.size, buffer.saving);
    // The host only reads inputs and outputs.
    if (buffer.lifetime == Lifetime::State)
      task.waitFor(Lane::Host, copies[stay.buffer].onHost);
    task.waitFor(copyLane(Lane::ToHost), std::max(copies[stay.buffer].offload, claimed));
    if (limit)
      task.waitFor(Lane::Compute, lastStep());
    agenda.ofPrefetch[index] = copies[stay.buffer].prefetch = add(task);
  }

  void offload(int32_t index) {
    const Stay &stay = stays[index];
    const Buffer &buffer = sequence.buffers[stay.buffer];
    Task task{copyLane(Lane::ToHost), runsOf(stay), offloadTime(problem.machine, buffer.size, buffer.onDisk)};
    task.waitFor(Lane::Compute, lastStep());
    task.waitFor(Lane::Host, copies[stay.buffer].onHost);
    task.waitFor(copyLane(Lane::Collective), copies[stay.buffer].collective);
    agenda.ofOffload[index] = copies[stay.buffer].offload = add(task);
  }

  void release(int32_t index) {
    if (limit && stays[index].offloaded())
      lingering.emplace(agenda.ofOffload[index], index);
    else
      giveBack(index);
  }

  void giveBack(int32_t index) {
    if (copies[stays[index].buffer].stay != index)
      return;
    copies[stays[index].buffer].stay = -1;
    used -= stays[index].room;
    agenda.claimedAt[index] = now();
  }

  void allocate(int32_t index) {
    const Stay &stay = stays[index];
    if (stay.previous >= 0)
      giveBack(stay.previous);
    copies[stay.buffer].stay = index;
    used += stay.room;
    for (; !lingering.empty() && used > *limit; lingering.pop()) {
      claimed = std::max(claimed, lingering.top().first);
      giveBack(lingering.top().second);
    }
    if (!stay.prefetched)
      stepAwaits = claimed;
  }

  using Lingering = std::pair<TaskIndex, int32_t>; ///< An offload and its stay.

  const Problem &problem;
  const Sequence &sequence;
  llvm::ArrayRef<Stay> stays;
  std::optional<Bytes> limit;
  Agenda agenda;
  std::vector<Copies> copies;
  std::priority_queue<Lingering, std::vector<Lingering>, std::greater<>> lingering;
  Bytes used;
  TaskIndex claimed = kNoTask; ///< The last offload whose room has been claimed.
  TaskIndex stepAwaits = kNoTask, lastOnHost = kNoTask;
};

} // namespace

std::vector<Action> listActions(const Sequence &sequence, llvm::ArrayRef<Stay> stays) {
  // A counting sort, so that prefetches at one position keep the order in which they are needed.
  std::vector<int32_t> starts(static_cast<size_t>(sequence.length() + 1) * SlotCount + 1);
  forEachAction(sequence, stays,
                [&](Position at, Slot slot, Action) { ++starts[at * SlotCount + slot + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Action> actions(starts.back());
  forEachAction(sequence, stays, [&](Position at, Slot slot, Action action) {
    actions[starts[at * SlotCount + slot]++] = action;
  });
  return actions;
}

Agenda listTasks(const Problem &problem, const Sequence &sequence, llvm::ArrayRef<Stay> stays,
                 std::optional<Bytes> limit) {
  return TaskLister(problem, sequence, stays, limit).run();
}

} // namespace memopt::solver
