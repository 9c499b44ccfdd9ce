#include "solver/Timing.h"

#include "solver/Agenda.h"
#include "solver/LoadProfile.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace memopt::solver {
namespace {

/// Beyond its own time, a copy is given this share of the step: real kernels and links jitter.
constexpr double kLeeway = 0.005;

/// A simulated run, seen from the sequence.
class Forecast {
public:
  Forecast(const Problem &problem, Agenda listed)
      : agenda(std::move(listed)), timeline(simulate(agenda.tasks, problem.machine)),
        leeway(timeline.length * kLeeway), reached{Seconds(0)} {
    reached.reserve(agenda.ofStep.size() + 1);
    for (TaskIndex task : agenda.ofStep)
      reached.push_back(timeline.end[task]);
  }

  Seconds startOf(Position step) const { return timeline.start[agenda.ofStep[step]]; }

  /// The last position that is reached comfortably before `time`.
  Position positionBefore(Seconds time) const {
    const auto after = std::ranges::upper_bound(reached, time - leeway);
    return std::max(static_cast<Position>(after - reached.begin()) - 1, 0);
  }

  Position positionBeforePrefetch(size_t stay) const {
    return positionBefore(timeline.start[agenda.ofPrefetch[stay]]);
  }

  /// The first position that is reached comfortably after a stay's offload, or else the last.
  Position positionAfterOffload(size_t stay) const {
    const Seconds done = timeline.end[agenda.ofOffload[stay]] + leeway;
    return static_cast<Position>(std::lower_bound(reached.begin(), reached.end() - 1, done) -
                                 reached.begin());
  }

  const Agenda agenda;
  const Timeline timeline;

private:
  Seconds leeway;
  std::vector<Seconds> reached; ///< Per position, when the steps before it have finished.
};

/// A caller that computes the loss itself writes such an input between the two passes.
bool isLateInput(const Sequence &sequence, const Stay &stay) {
  return sequence.buffers[stay.buffer].lifetime == Lifetime::Input && stay.first >= sequence.backwardBegin;
}

/// Per stay, where its prefetch should be issued so that it and all later ones arrive in time, even over a
/// contended link.
std::vector<Position> wantedBegins(const Problem &problem, const Sequence &sequence,
                                   llvm::ArrayRef<Stay> stays, const Forecast &forecast) {
  const Machine &machine = problem.machine;
  std::vector<Position> begins(stays.size());
  Seconds linkTaken = forecast.timeline.length;
  for (size_t index = stays.size(); index-- > 0;) {
    const Stay &stay = stays[index];
    if (!stay.prefetched)
      continue;
    const Bytes copied = stay.room - sequence.buffers[stay.buffer].saving;
    const Seconds copy = std::max(machine.copyLatency + copied / machine.toDeviceBusy,
                                  prefetchTime(machine, copied, sequence.buffers[stay.buffer].onDisk));
    linkTaken = std::min(linkTaken, forecast.startOf(stay.first)) - copy;
    const bool lateInput = isLateInput(sequence, stay);
    begins[index] =
        std::clamp(forecast.positionBefore(linkTaken), lateInput ? sequence.backwardBegin : 0, stay.first);
  }
  return begins;
}

/// Hands out the spare room in the order of the steps that the copies serve.
void lengthen(const Problem &problem, const Sequence &sequence, std::vector<Stay> &stays, Bytes limit,
              const Forecast &forecast) {
  const std::vector<Position> begins = wantedBegins(problem, sequence, stays, forecast);
  std::vector<int32_t> leaving;
  for (int32_t index = 0; index < std::ssize(stays); ++index)
    if (stays[index].offloaded())
      leaving.push_back(index);
  std::ranges::stable_sort(leaving, {}, [&](int32_t index) { return stays[index].last; });

  LoadProfile profile(loadOf(stays, sequence.length()));
  auto next = leaving.begin();
  const auto delayEndsUpTo = [&](Position at) {
    for (; next != leaving.end() && stays[*next].last < at; ++next) {
      Stay &stay = stays[*next];
      const Position latest = stay.next >= 0 ? stays[stay.next].begin : sequence.length();
      const Position wanted = std::clamp(forecast.positionAfterOffload(*next), stay.end, latest);
      stay.end = profile.firstAbove(stay.end, wanted, limit - stay.room);
      profile.add(stay.last + 1, stay.end, stay.room);
    }
  };
  for (size_t index = 0; index < stays.size(); ++index) {
    Stay &stay = stays[index];
    if (!stay.prefetched)
      continue;
    delayEndsUpTo(stay.first);
    const Position wanted = std::max(begins[index], stay.previous >= 0 ? stays[stay.previous].end : 0);
    stay.begin = profile.lastAbove(wanted, stay.first, limit - stay.room) + 1;
    profile.add(stay.begin, stay.first, stay.room);
  }
  delayEndsUpTo(sequence.length());
}

/// Fits each stay to the times at which its copies really ran. Room held while a copy merely queues would
/// make the stays harder to pack.
void trim(std::vector<Stay> &stays, const Forecast &forecast) {
  for (size_t index = 0; index < stays.size(); ++index) {
    Stay &stay = stays[index];
    if (stay.prefetched)
      stay.begin = std::clamp(forecast.positionBeforePrefetch(index), stay.begin, stay.first);
    if (stay.offloaded())
      stay.end =
          std::clamp(forecast.positionAfterOffload(index), stay.last + 1, forecast.agenda.claimedAt[index]);
  }
}

} // namespace

Seconds timeOf(const Problem &problem, const Sequence &sequence, llvm::ArrayRef<Stay> stays, Bytes limit) {
  return simulateUpdate(listTasks(problem, sequence, stays, limit).tasks, problem.machine,
                        problem.accumulate);
}

Seconds timeStays(const Problem &problem, const Sequence &sequence, std::vector<Stay> &stays, Bytes limit) {
  if (!problem.overlap)
    return timeOf(problem, sequence, stays, limit);

  lengthen(problem, sequence, stays, limit, {problem, listTasks(problem, sequence, stays, std::nullopt)});
  const Forecast forecast(problem, listTasks(problem, sequence, stays, limit));
  trim(stays, forecast);
  return problem.accumulate > 1 ? simulateUpdate(forecast.agenda.tasks, problem.machine, problem.accumulate)
                                : forecast.timeline.length;
}

void advancePrefetches(const Problem &faster, const Sequence &sequence, std::vector<Stay> &stays,
                       Bytes limit) {
  std::vector<Stay> earliest = stays;
  LoadProfile profile(loadOf(stays, sequence.length()));
  std::vector<Stay *> queue;
  for (Stay &stay : earliest)
    if (stay.prefetched)
      queue.push_back(&stay);
  std::ranges::stable_sort(queue, {}, &Stay::begin);
  Position front = 0; // None overtakes another, so none is delayed.
  for (Stay *stay : queue) {
    if (stay->previous >= 0)
      front = std::max(front, stays[stay->previous].end);
    if (isLateInput(sequence, *stay))
      front = std::max(front, sequence.backwardBegin);
    front = profile.lastAbove(front, stay->begin, limit - stay->room) + 1;
    profile.add(front, stay->begin, stay->room);
    stay->begin = front;
  }
  const Forecast forecast(faster, listTasks(faster, sequence, earliest, limit));
  for (size_t index = 0; index < stays.size(); ++index)
    if (stays[index].prefetched)
      stays[index].begin =
          std::clamp(forecast.positionBeforePrefetch(index), earliest[index].begin, stays[index].begin);
}

} // namespace memopt::solver
