#include "solver/PackProblem.h"

#include <algorithm>
#include <numeric>

namespace memopt::solver::packing {

Problem makeProblem(llvm::ArrayRef<Block> blocks) {
  std::vector<std::pair<int64_t, size_t>> starts, ends;
  for (size_t i = 0; i < blocks.size(); ++i)
    if (blocks[i].size.count > 0 && blocks[i].lower < blocks[i].upper)
      starts.emplace_back(blocks[i].lower, i);
  std::sort(starts.begin(), starts.end());

  Problem problem;
  for (auto [time, block] : starts) {
    ends.emplace_back(blocks[block].upper, problem.items.size());
    problem.items.push_back({.size = blocks[block].size.count});
    problem.origins.push_back(block);
  }
  std::sort(ends.begin(), ends.end());

  size_t started = 0;
  int64_t live = 0;
  for (auto [time, item] : ends) {
    const size_t startedBefore = started;
    for (; started < starts.size() && starts[started].first < time; ++started) {
      problem.items[started].lower = problem.sections();
      live += problem.items[started].size;
    }
    // The live set is maximal just before the first end that follows a start.
    if (started > startedBefore)
      problem.loads.push_back(live);
    problem.peak = std::max(problem.peak, live);
    problem.items[item].upper = problem.sections();
    live -= problem.items[item].size;
  }
  return problem;
}

Order orderByScore(llvm::ArrayRef<double> scores) {
  Order order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return scores[a] > scores[b]; });
  return order;
}

} // namespace memopt::solver::packing
