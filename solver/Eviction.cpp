#include "solver/Eviction.h"

#include "solver/LoadProfile.h"
#include "solver/Simulator.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

namespace memopt::solver {
namespace {

/// A buffer below this share of the limit frees too little to be worth a copy's latency.
constexpr double kTinyShare = 1.0 / 2048;

/// One use of a buffer that needs a stay, and the gap that follows it.
struct Touch {
  Use use;
  Bytes room;
  Position at = 0;
  Position next = -1; ///< The next use, if it needs the data.
  bool kept = false;  ///< The buffer stays until then.
  bool isFirst = false;
};

class Evictor {
public:
  Evictor(const Problem &problem, const Placement &placement, const Sequence &sequence,
          const EvictionChoice &choice, const Carried &carried)
      : problem(problem), sequence(sequence), choice(choice), carried(carried), ownLoad(sequence.length()),
        clock(sequence.length() + 1) {
    listTouches(placement);
  }

  std::vector<Stay> run() {
    for (Touch &touch : touches)
      touch.kept =
          touch.next >= 0 && ownLoad[touch.at] <= choice.limit && ownLoad[touch.next] <= choice.limit;
    const Bytes softLimit = choice.limit - choice.slack;
    const std::vector<int32_t> soft = evictDownTo(softLimit, true);
    const std::vector<int32_t> hard = evictDownTo(choice.limit, false);
    if (!soft.empty() || !hard.empty()) {
      LoadProfile profile(load());
      restore(hard, choice.limit, profile);
      restore(soft, softLimit, profile);
    }
    return formStays();
  }

private:
  void listTouches(const Placement &placement) {
    std::vector<int32_t> latest(sequence.buffers.size(), -1);
    touches.reserve(sequence.uses.size());
    for (Position at = 0; at < sequence.length(); ++at) {
      const Step &step = sequence.steps[at];
      clock[at + 1] = clock[at] + problem.calls[step.call].time;
      for (const Use &use : sequence.usesOf(step)) {
        const Bytes room = aligned(sequence.buffers[use.buffer].size);
        if (room == Bytes{} || placement.isResident(use.buffer))
          continue;
        const int32_t before = std::exchange(latest[use.buffer], static_cast<int32_t>(touches.size()));
        if (before >= 0 && use.reads)
          touches[before].next = at;
        touches.push_back({.use = use, .room = room, .at = at, .isFirst = before < 0});
        ownLoad[at] += room;
      }
    }
  }

  std::optional<Bytes> carryOffsetOf(BufferIndex buffer) const {
    return carried.empty() ? std::nullopt : carried[buffer];
  }

  std::vector<Bytes> load() const {
    std::vector<Bytes> loads(sequence.length() + 1);
    for (const Touch &touch : touches) {
      const bool isCarried = carryOffsetOf(touch.use.buffer).has_value();
      const Position end = isCarried && touch.next < 0 ? sequence.length() : touch.at + 1;
      loads[isCarried && touch.isFirst ? 0 : touch.at] += touch.room;
      loads[touch.kept ? touch.next : end] -= touch.room;
    }
    std::partial_sum(loads.begin(), loads.end(), loads.begin());
    return loads;
  }

  bool isTiny(const Touch &touch) const { return touch.room < scaled(choice.limit, kTinyShare); }

  /// The farthest next use goes first.
  int64_t urgeToEvict(const Touch &touch) const {
    const bool spansTurn = touch.at < sequence.backwardBegin && touch.next >= sequence.backwardBegin;
    const bool isState = sequence.buffers[touch.use.buffer].lifetime == Lifetime::State;
    const int rank = isTiny(touch) ? 0 : choice.stateFirst && spansTurn && isState ? 2 : 1;
    return int64_t{rank} * sequence.length() + touch.next;
  }

  /// Whether the buffer can be away at `at` and still be back in time.
  bool hidesCopies(const Touch &touch, Position at) const {
    const Buffer &buffer = sequence.buffers[touch.use.buffer];
    const Seconds copy = prefetchTime(problem.machine, touch.room - buffer.saving, buffer.onDisk);
    return !isTiny(touch) && clock[touch.next] - clock[at + 1] >= copy &&
           clock[touch.next] - clock[touch.at + 1] >= 3 * copy;
  }

  /// Returns the touches whose gaps it opened.
  std::vector<int32_t> evictDownTo(Bytes limit, bool onlyHidden) {
    const std::vector<Bytes> loads = load();
    std::vector<int32_t> evicted;
    std::priority_queue<std::pair<int64_t, int32_t>> candidates;
    std::vector<Bytes> returning(sequence.length());
    Bytes away;
    int32_t offered = 0;
    for (Position at = 0; at < sequence.length(); ++at) {
      away -= returning[at];
      if (loads[at] - away <= limit)
        continue;
      const auto helps = [&](const Touch &touch) {
        return touch.kept && touch.next > at && (!onlyHidden || hidesCopies(touch, at));
      };
      for (; offered < std::ssize(touches) && touches[offered].at < at; ++offered)
        if (helps(touches[offered]))
          candidates.emplace(urgeToEvict(touches[offered]), offered);
      for (; loads[at] - away > limit && !candidates.empty(); candidates.pop()) {
        Touch &touch = touches[candidates.top().second];
        if (!helps(touch))
          continue;
        touch.kept = false;
        away += touch.room;
        returning[touch.next] += touch.room;
        evicted.push_back(candidates.top().second);
      }
    }
    return evicted;
  }

  /// Closes the gaps that later evictions made needless.
  void restore(llvm::ArrayRef<int32_t> evicted, Bytes limit, LoadProfile &profile) {
    for (int32_t index : llvm::reverse(evicted)) {
      Touch &touch = touches[index];
      touch.kept = profile.firstAbove(touch.at + 1, touch.next, limit - touch.room) == touch.next;
      if (touch.kept)
        profile.add(touch.at + 1, touch.next, touch.room);
    }
  }

  /// Per buffer, whether the host must hold its last version.
  std::vector<bool> goingHome() const {
    std::vector<bool> home(sequence.buffers.size());
    for (size_t buffer = 0; buffer < problem.buffers.size(); ++buffer) {
      const Lifetime lifetime = problem.buffers[buffer].lifetime;
      home[buffer] = lifetime == Lifetime::State || lifetime == Lifetime::Output;
    }
    for (const HostStep &step : sequence.hostSteps)
      for (const Use &use : problem.calls[step.call].uses)
        home[use.buffer] = true;
    for (const Step &step : sequence.steps)
      if (step.deferred)
        for (const Use &use : sequence.usesOf(step))
          home[use.buffer] = true;
    return home;
  }

  std::vector<Stay> formStays() const {
    std::vector<Stay> stays;
    stays.reserve(sequence.buffers.size());
    std::vector<int32_t> latest(sequence.buffers.size(), -1);
    std::vector<bool> present(sequence.buffers.size());
    for (const Touch &touch : touches) {
      int32_t &current = latest[touch.use.buffer];
      if (!present[touch.use.buffer]) {
        const int32_t previous = std::exchange(current, static_cast<int32_t>(stays.size()));
        stays.push_back({.buffer = touch.use.buffer,
                         .room = touch.room,
                         .first = touch.at,
                         .begin = touch.at,
                         .prefetched = touch.use.reads,
                         .previous = previous});
        if (previous >= 0)
          stays[previous].next = current;
      }
      present[touch.use.buffer] = touch.kept;
      stays[current].last = touch.at;
      stays[current].end = touch.at + 1;
      if (touch.use.writes)
        stays[current].offloadAt = touch.at + 1;
    }
    const std::vector<bool> home = goingHome();
    for (Stay &stay : stays) {
      if (stay.next >= 0 ? !stays[stay.next].prefetched : !home[stay.buffer])
        stay.offloadAt = -1;
      if (stay.previous < 0 || stay.next < 0)
        stay.offset = carryOffsetOf(stay.buffer);
      if (stay.isCarriedIn()) {
        stay.begin = 0;
        stay.prefetched = false;
      }
      if (stay.offset && stay.next < 0)
        stay.end = sequence.length();
    }
    return stays;
  }

  const Problem &problem;
  const Sequence &sequence;
  const EvictionChoice &choice;
  const Carried &carried;
  std::vector<Touch> touches; ///< By position.
  std::vector<Bytes> ownLoad; ///< Per step, the room of its own buffers.
  std::vector<Seconds> clock; ///< Per position, the time if nothing stalls.
};

} // namespace

std::vector<Stay> chooseStays(const Problem &problem, const Placement &placement, const Sequence &sequence,
                              const EvictionChoice &choice, const Carried &carried) {
  return Evictor(problem, placement, sequence, choice, carried).run();
}

std::vector<Bytes> loadOf(llvm::ArrayRef<Stay> stays, Position length) {
  std::vector<Bytes> loads(length + 1);
  for (const Stay &stay : stays) {
    loads[stay.begin] += stay.room;
    loads[stay.end] -= stay.room;
  }
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
  return loads;
}

} // namespace memopt::solver
