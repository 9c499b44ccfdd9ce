#include "solver/packer/Greedy.h"

#include "solver/packer/FirstFit.h"
#include "solver/packer/Skyline.h"

#include <llvm/ADT/DenseMap.h>

#include <array>
#include <cmath>

namespace memopt::solver::packing {
namespace {

/// An item's score is a weighted sum of the logarithms of its size and length, and of its bonuses.
struct Recipe {
  Layout (*method)(const Problem &, const Order &);
  double sizeWeight = 1, lengthWeight = 0;
  /// Items live for more than this share of the time go first, longest first: nested ones stack perfectly.
  double longShare = 1;
  /// Items live where the load exceeds this share of the peak go before those that have room to spare.
  double tightShare = 1;
};

constexpr std::array kRecipes{
    Recipe{.method = fillSkyline, .sizeWeight = 0.01, .lengthWeight = 1},
    Recipe{.method = fitFirst},
    Recipe{.method = fillSkyline, .lengthWeight = 1},
    Recipe{.method = fitFirst, .tightShare = 0.98},
    Recipe{.method = fitFirst, .longShare = 0.25},
    Recipe{.method = fillSkyline, .lengthWeight = 0.01},
};

std::vector<double> score(const Problem &problem, const Recipe &recipe) {
  constexpr double kBonus = 100; // More than the logarithm of any size.
  std::vector<int32_t> tightBefore{0};
  for (const int64_t load : problem.loads)
    tightBefore.push_back(
        tightBefore.back() +
        (static_cast<double>(load) / static_cast<double>(problem.peak) > recipe.tightShare));

  std::vector<double> scores;
  scores.reserve(problem.items.size());
  for (const auto &[span, size, offset] : problem.items) {
    const double logLength = std::log(span.length());
    if (span.length() > recipe.longShare * problem.sections())
      scores.push_back(2 * kBonus + logLength);
    else
      scores.push_back(recipe.sizeWeight * std::log(size) + recipe.lengthWeight * logLength +
                       (tightBefore[span.upper] > tightBefore[span.lower] ? kBonus : 0));
  }
  return scores;
}

/// Tells layouts of one height apart: the less that sticks out above the peak, the nearer the next gain.
double measureOverflow(const Problem &problem, const Layout &layout) {
  double sum = 0;
  for (size_t i = 0; i < problem.items.size(); ++i) {
    const auto excess = static_cast<double>(layout.offsets[i] + problem.items[i].size - problem.peak);
    sum += excess > 0 ? excess * excess : 0;
  }
  return sum;
}

} // namespace

GreedyPacker::GreedyPacker(const Problem &problem) : problem(problem) { makePass(); }

int64_t GreedyPacker::improve(int64_t goal, int64_t allowance) {
  const int64_t before = work;
  while (work - before < allowance && layout.height > std::max(goal, problem.peak))
    makePass();
  return work - before;
}

void GreedyPacker::makePass() {
  if (passes < std::ssize(kRecipes))
    attempt(kRecipes[passes].method, score(problem, kRecipes[passes]));
  else
    attempt(method, passes % 2 == 0 ? promoteOverflow() : shiftKinds());
  ++passes;
}

void GreedyPacker::attempt(Method newMethod, Scores newScores) {
  Layout newLayout = newMethod(problem, orderByScore(newScores));
  work += newLayout.work;
  const double newOverflow = measureOverflow(problem, newLayout);
  if (method && std::pair(newLayout.height, newOverflow) > std::pair(layout.height, overflow))
    return;
  method = newMethod;
  scores = std::move(newScores);
  layout = std::move(newLayout);
  overflow = newOverflow;
}

/// Moves whole kinds of item in the order. A model repeats its layers, so what helps in one helps in all.
GreedyPacker::Scores GreedyPacker::shiftKinds() {
  constexpr int32_t kShortLength = 8;
  constexpr double kShiftedShare = 0.25;
  const auto peakSection =
      static_cast<int32_t>(std::ranges::max_element(problem.loads) - problem.loads.begin());
  llvm::DenseMap<std::pair<int64_t, int>, double> shifts;
  Scores shifted = scores;
  for (size_t i = 0; i < shifted.size(); ++i) {
    const auto &[span, size, offset] = problem.items[i];
    const int kind =
        (span.length() > kShortLength) + 2 * (span.lower > peakSection) + 4 * (span.upper > peakSection);
    const auto [shift, isNew] = shifts.try_emplace({size, kind}, 0);
    if (isNew && uniform(random) < kShiftedShare)
      shift->second = 2 * uniform(random) - 1;
    shifted[i] += shift->second;
  }
  return shifted;
}

/// Lets the items that ended up highest choose earlier.
GreedyPacker::Scores GreedyPacker::promoteOverflow() {
  const double threshold = static_cast<double>(layout.height - problem.peak) * std::sqrt(uniform(random));
  const double boost = std::exp2(4 * uniform(random) - 1);
  Scores promoted = scores;
  for (size_t i = 0; i < promoted.size(); ++i)
    if (static_cast<double>(layout.offsets[i] + problem.items[i].size - problem.peak) > threshold)
      promoted[i] += boost * uniform(random);
  return promoted;
}

} // namespace memopt::solver::packing
