#include "solver/PackSearch.h"

#include "solver/PackPartial.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace memopt::solver::packing {
namespace {

enum class Outcome { Found, Impossible, Unfinished };

/// The Luby sequence 1 1 2 1 1 2 4 ..., from `run` = 1: within a logarithm of the best restart schedule.
int64_t luby(uint64_t run) {
  while (!std::has_single_bit(run + 1))
    run -= std::bit_floor(run) - 1;
  return static_cast<int64_t>((run + 1) / 2);
}

/// Depth-first search that branches on whether an item lies on the floor of its valley.
class Search {
public:
  Search(const Problem &problem, int64_t capacity)
      : problem(problem), layout(problem, capacity), blame(problem.sections(), 1),
        candidateSteps(problem.sections() + 1) {}

  /// Starts afresh, keeping only a fading memory of which sections were hard.
  Outcome run(const Order &order, int64_t decisionLimit, int64_t workLimit) {
    layout.restart(order);
    path.clear();
    for (double &weight : blame)
      weight = (weight + 1) / 2;
    for (; decisionLimit > 0 && work() < workLimit; --decisionLimit) {
      const std::optional<Decision> decision = choose();
      if (!decision)
        return Outcome::Found;
      path.push_back(*decision);
      std::optional<Conflict> conflict =
          decision->item ? layout.place(*decision->item) : layout.raise(decision->valley);
      while (conflict) {
        if (!backjump(*conflict))
          return Outcome::Impossible;
        conflict = layout.defer(*path.back().item, path.back().valley);
      }
    }
    return Outcome::Unfinished;
  }

  Layout result() const { return layout.finished(); }
  int64_t work() const { return layout.work() + ownWork; }

private:
  struct Decision {
    Span valley;
    std::optional<int32_t> item; ///< Placed first and deferred second; without one, the valley is raised.
    size_t mark;
    Span cause; ///< What the decision and the failures below it depend on.
    bool deferred = false;
  };

  Decision decide(Span valley, std::optional<int32_t> item) const {
    return {valley, item, layout.mark(), layout.surroundings(valley)};
  }

  /// Works on the section with the fewest ways to cover its floor, relative to the conflicts that it has had.
  std::optional<Decision> choose() {
    Span bestValley;
    int32_t bestSection = 0;
    double fewest = std::numeric_limits<double>::infinity();
    for (Span valley = layout.nextValley(0); valley.length() > 0; valley = layout.nextValley(valley.upper)) {
      if (!countCandidates(valley))
        return decide(valley, std::nullopt);
      int32_t candidates = 0;
      for (int32_t section = valley.lower; section < valley.upper; ++section) {
        candidates += candidateSteps[section];
        const double ways = candidates + layout.hasSlack(section);
        if (candidates > 0 && ways < fewest * blame[section]) {
          fewest = ways / blame[section];
          bestValley = valley;
          bestSection = section;
        }
      }
    }
    if (bestValley.length() == 0)
      return std::nullopt;
    return decide(bestValley, preferredCandidate(bestValley, bestSection));
  }

  /// Fills `candidateSteps` over `valley`, and returns whether it has any candidate.
  bool countCandidates(Span valley) {
    std::fill_n(&candidateSteps[valley.lower], valley.length() + 1, 0);
    bool any = false;
    for (const int32_t item : problem.startingIn(valley)) {
      ++ownWork;
      if (!layout.isCandidate(item, valley))
        continue;
      ++candidateSteps[problem.items[item].span.lower];
      --candidateSteps[problem.items[item].span.upper];
      any = true;
    }
    ownWork += valley.length();
    return any;
  }

  std::optional<int32_t> preferredCandidate(Span valley, int32_t section) const {
    std::optional<int32_t> best;
    for (const int32_t item : problem.startingIn({valley.lower, section + 1}))
      if (layout.isCandidate(item, valley) && problem.items[item].span.contains(section) &&
          (!best || layout.rank(item) < layout.rank(*best)))
        best = item;
    return best;
  }

  /// Undoes decisions up to the last one that bears on `conflict` and has a branch left, if there is one.
  bool backjump(Conflict conflict) {
    if (conflict.overfull)
      ++blame[*conflict.overfull];
    for (; !path.empty(); path.pop_back()) {
      Decision &last = path.back();
      if (!conflict.cause.overlaps(last.item ? problem.items[*last.item].span : last.valley))
        continue;
      last.cause.include(conflict.cause);
      if (last.item && !last.deferred) {
        last.deferred = true;
        layout.undoTo(last.mark);
        return true;
      }
      conflict.cause = last.cause;
    }
    return false;
  }

  const Problem &problem;
  PartialLayout layout;
  std::vector<Decision> path;
  std::vector<double> blame;           ///< By section.
  std::vector<int32_t> candidateSteps; ///< By section: how many more candidates than the one before.
  int64_t ownWork = 0;
};

/// Long items first, since short ones fill holes more easily; each run weighs size differently, with noise.
Order orderForRun(const Problem &problem, uint64_t run, std::mt19937 &random) {
  constexpr std::array kSizeWeights{0.01, 1.0, 0.01, 0.3, 0.01, 10.0};
  constexpr double kNoise = 0.3;
  const double sizeWeight = kSizeWeights[(run - 1) % kSizeWeights.size()];
  std::vector<double> scores;
  for (const Item &item : problem.items)
    scores.push_back((std::log(item.span.length()) + sizeWeight * std::log(item.size)) /
                         std::max(1.0, sizeWeight) +
                     kNoise * uniform(random));
  return orderByScore(scores);
}

} // namespace

int64_t descentWork(const Problem &problem) {
  int64_t work = std::ssize(problem.items) * problem.sections();
  for (const Item &item : problem.items)
    work += 8 * static_cast<int64_t>(problem.startingIn(item.span).size());
  return work;
}

std::optional<Layout> searchLayout(const Problem &problem, int64_t capacity, int64_t &work) {
  if (problem.peak > capacity)
    return std::nullopt;
  constexpr int64_t kDecisionsPerItem = 4;
  Search search(problem, capacity);
  std::mt19937 random; // NOLINT(cert-msc32-c,cert-msc51-cpp): results must repeat.
  Outcome outcome = Outcome::Unfinished;
  for (uint64_t run = 1; outcome == Outcome::Unfinished && search.work() < work; ++run)
    outcome = search.run(orderForRun(problem, run, random),
                         (kDecisionsPerItem * std::ssize(problem.items) + 1) * luby(run), work);
  work -= search.work();
  return outcome == Outcome::Found ? std::optional(search.result()) : std::nullopt;
}

} // namespace memopt::solver::packing
