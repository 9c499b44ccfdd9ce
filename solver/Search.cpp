#include "solver/Search.h"

#include "support/Ranges.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/Sequence.h>
#include <llvm/ADT/SmallSet.h>

#include <algorithm>
#include <random>

namespace memopt::solver {
namespace {

/// A knob that stands for a share has this many steps.
constexpr int kFull = 128;

constexpr double kSlackShares[] = {0, 1.0 / 64, 1.0 / 32, 1.0 / 16, 1.0 / 8, 1.0 / 4, 1.0 / 2};
/// Of the budget. What the longest replay is offloaded for a while, which takes less of the host than saving
/// several activations in each layer of a long sequence.
constexpr double kSegmentShares[] = {1.0 / 64, 1.0 / 32, 1.0 / 16, 1.0 / 8, 1.0 / 4, 1.0 / 2, 1, 2, 4, 8};
constexpr int kShortestForcedSegment = 3, kLongestUsualSegment = 5;          ///< Indices into those.
constexpr double kTailShares[] = {0, 1.0 / 256, 1.0 / 16, 1.0 / 8, 1.0 / 4}; ///< Of the budget.

constexpr int kDepths[] = {0, 1, 2, 4, 8, 16};

/// The room first left for the packer's waste, as a share of the budget.
constexpr double kFirstMargin = 0.004;

/// Tie-breakers: a hidden copy still costs a launch and some risk, and host memory has other uses.
constexpr double kLinkTimeWeight = 0.02, kHostTimeWeight = 0.04;

/// Far above any time. Infeasible drafts cost multiples of it, so that the search can climb out of them.
constexpr double kInfeasible = 1e12;

/// How many drafts each stage of the search may price.
struct Effort {
  size_t starts;   ///< Points of the grid that are refined.
  int refinement;  ///< Per refinement.
  int wanderCalls; ///< The random moves stop once their drafts have covered this many calls.
};
constexpr int kMostWanderDrafts = 480;

/// A step within a few MiB is over in milliseconds, and does not repay a long search.
Effort effortFor(const Problem &problem) {
  return problem.budget < Bytes{64 << 20} ? Effort{1, 25, 8'000} : Effort{4, 150, 4'000'000};
}

double share(int steps) { return static_cast<double>(steps) / kFull; }

/// The most room that one call needs even if all state is resident.
Bytes largestTransientNeed(const Problem &problem) {
  const auto room = [&](const Use &use) {
    return problem.buffers[use.buffer].lifetime == Lifetime::State ? Bytes{} : problem.room(use.buffer);
  };
  return largestOf(llvm::makeArrayRef(problem.calls).take_front(problem.updateBegin),
                   [&](const Call &call) { return sumOf(call.uses, room); });
}

} // namespace

Search::Search(const Problem &problem, Drafter &drafter) : problem(problem), drafter(drafter) {
  const Bytes spare = problem.budget - problem.largestCall().room;
  margin = std::min(scaled(problem.budget, kFirstMargin), scaled(spare, 0.5));
  mostResident = std::min(drafter.stateBytes(), problem.budget - margin - largestTransientNeed(problem));

  const auto upTo = [](bool open, size_t count) { return Range{0, open ? static_cast<int>(count) - 1 : 0}; };
  const bool trains = !problem.chunks.empty(), places = !problem.residents;
  const bool replays = problem.recomputation != Recompute::Never && drafter.savedBytes() > Bytes{};
  const bool always = problem.recomputation == Recompute::Always;
  ranges[Resident] = upTo(places, kFull + 1);
  ranges[Recomputed] = replays && always ? Range{kFull, kFull} : upTo(replays, kFull + 1);
  ranges[Streamed] = ranges[Early] = ranges[EarlySpread] = upTo(trains, kFull + 1);
  // With no overlap, the host only updates at the head of the step, while nothing else runs.
  ranges[EarlyStreamed] = problem.overlap ? upTo(trains, kFull + 1) : Range{kFull, kFull};
  ranges[Slack] = upTo(problem.overlap, std::size(kSlackShares));
  ranges[Segment] = upTo(replays, kLongestUsualSegment + 1);
  // Barriers between all calls would leave nothing to replay, and be the fastest way to obey.
  if (replays && always)
    ranges[Segment].low = kShortestForcedSegment;
  ranges[SparedTail] = upTo(replays && !always, std::size(kTailShares));
  ranges[Spread] = upTo(places, 2);
  ranges[StateLast] = upTo(places && trains, 2);
  ranges[StateFirst] = upTo(problem.backwardBegin < problem.updateBegin, 2);
  const bool sharded = problem.hasCollectives();
  ranges[Resharded] = upTo(sharded && problem.backwardBegin < problem.updateBegin && !problem.resharded &&
                               !problem.collectiveOrder,
                           kFull + 1);
  ranges[Depth] = upTo(sharded && problem.overlap, std::size(kDepths));
  ranges[CarriedShare] = upTo(drafter.canCarry(), kFull + 1);
}

Strategy Search::strategyAt(const Point &point) const {
  const Bytes segment = std::min(scaled(problem.budget, kSegmentShares[point[Segment]]),
                                 scaled(drafter.savedBytes(), kSegmentShares[point[Segment]] * 2));
  return {
      .placement = {point[Resident] == kFull ? mostResident : scaled(mostResident, share(point[Resident])),
                    point[Spread] != 0, point[StateLast] != 0, share(point[Early]), share(point[EarlySpread]),
                    share(point[Streamed]), share(point[EarlyStreamed])},
      .recompute = {share(point[Recomputed]), segment,
                    scaled(problem.budget, kTailShares[point[SparedTail]])},
      .collectives = {problem.resharded.value_or(share(point[Resharded])), kDepths[point[Depth]]},
      .slack = kSlackShares[point[Slack]],
      .stateFirst = point[StateFirst] != 0,
      .carried = share(point[CarriedShare]),
      .margin = margin};
}

Search::Point Search::clamped(Point point) const {
  for (size_t knob = 0; knob < KnobCount; ++knob)
    point[knob] = std::clamp(point[knob], ranges[knob].low, ranges[knob].high);
  return point;
}

double Search::price(const Point &point) {
  // Knobs that have no effect here share one price.
  Point key = point;
  if (point[Recomputed] == 0)
    key[Segment] = key[SparedTail] = 0;
  if (point[Resident] == kFull && mostResident == drafter.stateBytes())
    key[Streamed] = key[Early] = key[Spread] = key[StateLast] = key[StateFirst] = key[CarriedShare] = 0;
  if (key[Early] == 0)
    key[EarlySpread] = key[EarlyStreamed] = 0;
  const auto [entry, isNew] = prices.try_emplace(key);
  if (!isNew)
    return entry->second;

  const Draft draft = drafter.draft(strategyAt(point));
  if (draft.shortfall > Bytes{})
    return entry->second = kInfeasible * (3 + ratio(draft.shortfall, problem.budget));
  if (const Bytes host = draft.host + draft.staging; problem.hostBudget && host > *problem.hostBudget)
    return entry->second =
               kInfeasible * (2 - ratio(std::max(*problem.hostBudget, Bytes{1}), host + Bytes{1}));
  const Seconds hostTime = draft.host / problem.machine.hostUpdate;
  return entry->second = (draft.time + kLinkTimeWeight * draft.linkTime + kHostTimeWeight * hostTime).count();
}

std::vector<Search::Point> Search::grid() const {
  Point point{};
  point[Slack] = 3;
  point[Segment] = 3;
  point[CarriedShare] = kFull * 15 / 16;

  point[EarlyStreamed] = problem.needsStats() ? kFull / 2 : kFull / 4;
  point[EarlySpread] = problem.needsStats() ? 0 : kFull * 3 / 4;
  std::vector<Point> points;
  for (int resident : {kFull, kFull * 7 / 8, kFull * 5 / 8, kFull * 3 / 8, 0})
    for (int recompute : {0, kFull / 2, kFull * 3 / 4, kFull * 7 / 8, kFull})
      for (bool mixed : {false, true}) {
        point[Resident] = resident;
        point[Recomputed] = recompute;
        point[SparedTail] = recompute == kFull ? 0 : 1;
        point[Streamed] = mixed ? kFull / 4 : 0;
        point[Early] = !mixed ? 0 : problem.needsStats() ? kFull / 8 : kFull / 2;
        point[Resharded] = recompute == 0 && !mixed ? 0 : kFull;
        point[Depth] = resident == 0 && !mixed ? 0 : 2;
        points.push_back(clamped(point));
      }
  return points;
}

/// Each is also tried backwards.
std::vector<Search::Point> Search::moves(int stride) const {
  std::vector<Point> moves;
  for (size_t knob = 0; knob < KnobCount; ++knob)
    moves.emplace_back()[knob] = ranges[knob].high == kFull ? stride : 1;
  moves[EarlySpread][EarlySpread] = moves[EarlyStreamed][EarlyStreamed] = 2 * stride;
  // The room that replays free can go to state.
  Point &trade = moves.emplace_back();
  trade[Resident] = trade[Recomputed] = stride;
  // Early updates on the device take the place of streamed ones.
  Point &shift = moves.emplace_back();
  shift[Early] = 2 * stride;
  shift[Streamed] = -stride;
  return moves;
}

/// A pattern search: follows each move while it pays, and halves the stride once none does.
Search::Point Search::refine(Point point, int stride, int finestStride, int drafts) {
  const size_t stop = prices.size() + drafts;
  double cheapest = price(point);
  const auto follow = [&](const Point &move, int sign) {
    Point next = point;
    for (size_t knob = 0; knob < KnobCount; ++knob)
      next[knob] += sign * move[knob];
    next = clamped(next);
    if (prices.size() >= stop || price(next) >= cheapest)
      return false;
    cheapest = price(point = next);
    return true;
  };
  while (stride >= finestStride && prices.size() < stop) {
    const double before = cheapest;
    for (const Point &move : moves(stride)) {
      const int sign = follow(move, 1) ? 1 : -1;
      while (follow(move, sign)) {
      }
    }
    if (cheapest > before * 0.995)
      stride /= 2;
  }
  return point;
}

void Search::explore() {
  std::vector<Point> starts = grid();
  const auto byPrice = [&](const Point &point) { return price(point); };
  if (ranges[Segment].high > 0 && price(std::ranges::min(starts, {}, byPrice)) >= kInfeasible) {
    ranges[Segment].high = std::size(kSegmentShares) - 1;
    for (Point point : grid())
      while (point[Recomputed] >= kFull * 7 / 8 && point[Streamed] == 0 &&
             point[Segment]++ < ranges[Segment].high)
        starts.push_back(point);
  }
  std::ranges::stable_sort(starts, {}, byPrice);
  // Points that replay as much as a cheaper one tend to end where it does.
  llvm::SmallSet<int, 4> amounts;
  llvm::erase_if(starts, [&](const Point &start) { return !amounts.insert(start[Recomputed]).second; });
  const Effort effort = effortFor(problem);
  starts.resize(std::min(starts.size(), effort.starts));
  for (Point &start : starts)
    start = refine(start, kFull / 8, kFull / 32, effort.refinement);
  incumbent = refine(std::ranges::min(starts, {}, byPrice), kFull / 16, 1, effort.refinement);
  wander(std::min(kMostWanderDrafts, effort.wanderCalls / (static_cast<int>(problem.calls.size()) + 1)));
}

/// Turns a few knobs at once, at random: the prices are too rugged for single moves to reach the best.
void Search::wander(int drafts) {
  std::mt19937 random; // Its default seed, and its raw output, are the same everywhere.
  const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
  auto knobs = llvm::to_vector(llvm::seq<int>(0, problem.hasCollectives() ? CarriedShare : Resharded));
  if (drafter.canCarry())
    knobs.push_back(CarriedShare);
  for (int draft = 0; draft < drafts; ++draft) {
    Point next = incumbent;
    for (int turns = between(1, 4); turns > 0; --turns) {
      const int knob = knobs[between(0, static_cast<int>(knobs.size()) - 1)];
      const int reach = ranges[knob].high == kFull ? kFull >> between(2, 6) : std::min(2, ranges[knob].high);
      next[knob] += between(-reach, reach);
    }
    if (next = clamped(next); price(next) <= price(incumbent))
      incumbent = next;
  }
}

void Search::widenMargin(Bytes wider) {
  // The room comes either from the stays or from the residents.
  Point fewer = incumbent;
  fewer[Resident] -= static_cast<int>(std::min(1.0, ratio(wider - margin, mostResident)) * kFull) + 1;
  fewer = clamped(fewer);
  margin = wider;
  prices.clear();
  incumbent = refine(price(fewer) < price(incumbent) ? fewer : incumbent, kFull / 32, 1,
                     effortFor(problem).refinement / 5);
}

} // namespace memopt::solver
