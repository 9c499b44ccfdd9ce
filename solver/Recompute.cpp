#include "solver/Recompute.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <utility>

namespace memopt::solver {
namespace {

/// So that a call with no measured time is not replayed for no gain.
constexpr Seconds kShortestCall{1e-9};

/// The ladder's exchange rates, as powers of two times the forward pass's own saved bytes per second.
constexpr double kRungExponents[] = {-8, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6};

/// Updates do not count: they are scheduled around the replays.
std::vector<CallIndex> lastWriters(const Problem &problem) {
  std::vector<CallIndex> last(problem.buffers.size(), -1);
  for (CallIndex call = 0; call < problem.updateBegin; ++call)
    for (const Use &use : problem.calls[call].uses)
      if (use.writes)
        last[use.buffer] = call;
  return last;
}

} // namespace

ReplayRules::ReplayRules(const Problem &problem)
    : replayable(problem.backwardBegin), earlierWriters(problem.backwardBegin),
      maker(problem.buffers.size(), -1), firstWriter(problem.buffers.size(), -1) {
  const std::vector<CallIndex> lastWriter = lastWriters(problem);
  // Here `maker` follows the current version.
  for (CallIndex call = 0; call < problem.backwardBegin; ++call) {
    // A gathered chunk is not saved: it is gathered again, which is decided apart.
    if (problem.calls[call].collective != Collective::None)
      continue;
    bool allowed = problem.calls[call].repeatable;
    for (const Use &use : problem.calls[call].uses) {
      if (!use.writes) {
        allowed &= lastWriter[use.buffer] < call;
      } else if (!use.effect) {
        allowed &= problem.buffers[use.buffer].lifetime == Lifetime::Step;
        if (maker[use.buffer] >= 0)
          earlierWriters[call].push_back(maker[use.buffer]);
        else
          allowed &= firstWriter[use.buffer] < 0;
      }
    }
    replayable[call] = allowed;
    for (const Use &use : problem.calls[call].uses) {
      if (!use.writes || problem.buffers[use.buffer].lifetime != Lifetime::Step)
        continue;
      maker[use.buffer] = allowed && !use.effect ? call : -1;
      if (firstWriter[use.buffer] < 0)
        firstWriter[use.buffer] = call;
    }
  }
  for (size_t buffer = 0; buffer < maker.size(); ++buffer)
    if (maker[buffer] != lastWriter[buffer])
      maker[buffer] = -1;
  for (size_t call = problem.updateBegin; call < problem.calls.size(); ++call)
    for (const Use &use : problem.calls[call].uses)
      maker[use.buffer] = -1;
}

// On the sink's side are the replayed calls and the buffers that the backward pass or a replay needs.
SavingCut::SavingCut(const Problem &problem, const ReplayRules &rules, CallIndex firstReader,
                     const std::vector<bool> &pinned, const std::vector<bool> &costless) {
  using Net = FlowNetwork;
  for (CallIndex call = 0; call < problem.backwardBegin; ++call) {
    const Net::Vertex vertex = network.addVertex();
    calls.push_back({vertex, network.addEdge(Net::kSource, vertex, 0), problem.calls[call].time});
  }
  std::vector<Net::Vertex> vertices(problem.buffers.size(), -1);
  const auto need = [&](BufferIndex buffer, Net::Vertex reader) {
    if (rules.firstWriter[buffer] < 0 || (!costless.empty() && costless[buffer]))
      return;
    if (vertices[buffer] < 0) {
      vertices[buffer] = network.addVertex();
      const bool remade = rules.maker[buffer] >= 0 && (pinned.empty() || !pinned[buffer]);
      network.addEdge(remade ? calls[rules.maker[buffer]].vertex : Net::kSource, vertices[buffer],
                      problem.room(buffer).count);
    }
    network.addEdge(vertices[buffer], reader, Net::kUnbounded);
  };
  for (CallIndex call = 0; call < problem.backwardBegin; ++call) {
    if (!rules.replayable[call])
      continue;
    for (CallIndex earlier : rules.earlierWriters[call])
      network.addEdge(calls[earlier].vertex, calls[call].vertex, Net::kUnbounded);
    for (const Use &use : problem.calls[call].uses)
      if (!use.writes)
        need(use.buffer, calls[call].vertex);
  }
  std::vector<bool> seen(problem.buffers.size());
  for (CallIndex call = firstReader; call < problem.updateBegin; ++call)
    for (const Use &use : problem.calls[call].uses) {
      if (use.reads && !seen[use.buffer])
        need(use.buffer, Net::kSink);
      seen[use.buffer] = true;
    }
}

Bytes SavingCut::minimise(Bandwidth exchange, Seconds shortest) {
  constexpr double kLargest = 1e17;
  for (CallVertex &call : calls) {
    const double price = std::max(call.time, shortest).count() * exchange.bytesPerSecond;
    const auto capacity = static_cast<int64_t>(std::min(price, kLargest));
    network.widen(call.edge, capacity - std::exchange(call.capacity, capacity));
  }
  return minimum = {network.cut()};
}

Bytes SavingCut::saved() const {
  Bytes saved = minimum;
  for (const CallVertex &call : calls)
    if (network.onSinkSide(call.vertex))
      saved -= {call.capacity};
  return saved;
}

Recomputer::Recomputer(const Problem &problem)
    : problem(problem), replayRules(problem), lastForwardUse(problem.buffers.size(), -1),
      savedBefore(problem.backwardBegin + 1) {
  std::vector<bool> counted(problem.buffers.size());
  for (CallIndex call = 0; call < problem.updateBegin; ++call)
    for (const Use &use : problem.calls[call].uses) {
      const CallIndex writer = replayRules.firstWriter[use.buffer];
      if (call < problem.backwardBegin) {
        lastForwardUse[use.buffer] = call;
      } else if (writer >= 0 && !counted[use.buffer]) {
        counted[use.buffer] = true;
        if (use.reads)
          savedBefore[writer + 1] += problem.room(use.buffer);
      }
    }
  std::partial_sum(savedBefore.begin(), savedBefore.end(), savedBefore.begin());
}

/// The barriers that the fewest bytes cross in all, among those at most `segment` apart.
std::vector<CallIndex> Recomputer::placeBarriers(Bytes segment) const {
  const CallIndex end = problem.backwardBegin;
  std::vector<Bytes> crossing(end + 2);
  for (BufferIndex buffer = 0; buffer < std::ssize(lastForwardUse); ++buffer)
    if (const CallIndex writer = replayRules.firstWriter[buffer]; writer >= 0) {
      crossing[writer + 1] += problem.room(buffer);
      crossing[lastForwardUse[buffer] + 1] -= problem.room(buffer);
    }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());

  std::vector<Bytes> cost(end + 1);
  std::vector<CallIndex> previous(end + 1);
  std::deque<CallIndex> window{0}; // By rising cost.
  for (CallIndex at = 1; at <= end; ++at) {
    while (window.size() > 1 && savedBefore[at] - savedBefore[window.front()] > segment)
      window.pop_front();
    previous[at] = window.front();
    cost[at] = cost[previous[at]] + crossing[at] + Bytes{1};
    while (!window.empty() && cost[window.back()] >= cost[at])
      window.pop_back();
    window.push_back(at);
  }
  std::vector<CallIndex> barriers;
  for (CallIndex at = end; at > 0; at = previous[at])
    barriers.push_back(at);
  std::ranges::reverse(barriers);
  return barriers;
}

const Recomputer::Ladder &Recomputer::ladderFor(Bytes segment) {
  const auto [found, isNew] = ladders.try_emplace(segment);
  Ladder &ladder = found->second;
  if (!isNew)
    return ladder;
  ladder.barriers = placeBarriers(segment);
  ladder.pinned.resize(problem.buffers.size());
  for (size_t buffer = 0; buffer < ladder.pinned.size(); ++buffer)
    if (const CallIndex writer = replayRules.firstWriter[buffer]; writer >= 0)
      ladder.pinned[buffer] = *std::ranges::upper_bound(ladder.barriers, writer) <= lastForwardUse[buffer];

  Seconds forward{0};
  for (CallIndex call = 0; call < problem.backwardBegin; ++call)
    forward += std::max(problem.calls[call].time, kShortestCall);
  const double typical = static_cast<double>(savedBytes().count) / forward.count();
  SavingCut cut(problem, replayRules, problem.backwardBegin, ladder.pinned, {});
  for (double exponent : kRungExponents) {
    cut.minimise({typical * std::exp2(exponent)}, kShortestCall);
    Rung rung{std::vector<bool>(problem.backwardBegin), cut.saved()};
    if (rung.saved >= savedBytes())
      break;
    for (CallIndex call = 0; call < problem.backwardBegin; ++call)
      rung.replays[call] = cut.replays(call);
    if (!ladder.rungs.empty() && ladder.rungs.back().saved == rung.saved)
      ladder.rungs.pop_back();
    ladder.rungs.push_back(std::move(rung));
  }
  ladder.rungs.push_back({std::vector<bool>(problem.backwardBegin), savedBytes()});
  std::ranges::reverse(ladder.rungs);
  return ladder;
}

CallIndex Recomputer::firstCallAfterSaving(Bytes saved) const {
  const auto after = std::ranges::upper_bound(savedBefore, saved);
  return static_cast<CallIndex>(std::max<ptrdiff_t>(after - savedBefore.begin() - 1, 0));
}

std::vector<bool> Recomputer::choose(const RecomputeChoice &choice) {
  std::vector<bool> recomputed(problem.buffers.size());
  if (choice.amount <= 0 || savedBytes() == Bytes{})
    return recomputed;
  const Ladder &ladder = ladderFor(choice.segment);
  if (ladder.rungs.size() < 2)
    return recomputed;

  // Between two rungs, the higher one serves the early calls, whose results would wait longest.
  const Bytes target = savedBytes() - scaled(savedBytes() - ladder.rungs.back().saved, choice.amount);
  size_t high = 1;
  while (high + 1 < ladder.rungs.size() && ladder.rungs[high].saved > target)
    ++high;
  const Rung &more = ladder.rungs[high], &fewer = ladder.rungs[high - 1];
  const double part = ratio(fewer.saved - target, fewer.saved - more.saved);
  const CallIndex split =
      *std::ranges::lower_bound(ladder.barriers, firstCallAfterSaving(scaled(savedBytes(), part)));
  const CallIndex tail = firstCallAfterSaving(savedBytes() - choice.sparedTail);
  for (size_t buffer = 0; buffer < recomputed.size(); ++buffer) {
    const CallIndex maker = replayRules.maker[buffer];
    recomputed[buffer] =
        maker >= 0 && maker < tail && !ladder.pinned[buffer] && (maker < split ? more : fewer).replays[maker];
  }
  return recomputed;
}

} // namespace memopt::solver
