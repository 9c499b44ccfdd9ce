#include "solver/packer/Problem.h"

#include <numeric>

namespace memopt::solver::packing {

Problem makeProblem(llvm::ArrayRef<Block> blocks) {
  std::vector<std::pair<int64_t, size_t>> starts, ends;
  for (size_t i = 0; i < blocks.size(); ++i)
    if (blocks[i].size.count > 0 && blocks[i].lower < blocks[i].upper)
      starts.emplace_back(blocks[i].lower, i);
  std::sort(starts.begin(), starts.end());

  Problem problem{.firstItems = {0}};
  for (auto [time, block] : starts) {
    ends.emplace_back(blocks[block].upper, problem.items.size());
    problem.items.push_back({.size = blocks[block].size.count, .offset = blocks[block].offset});
    problem.origins.push_back(block);
  }
  std::sort(ends.begin(), ends.end());

  size_t started = 0;
  int64_t live = 0;
  for (auto [time, item] : ends) {
    const size_t startedBefore = started;
    for (; started < starts.size() && starts[started].first < time; ++started) {
      problem.items[started].span.lower = problem.sections();
      live += problem.items[started].size;
    }
    // The live set is maximal just before the first end that follows a start.
    if (started > startedBefore) {
      problem.loads.push_back(live);
      problem.firstItems.push_back(static_cast<int32_t>(started));
    }
    problem.peak = std::max(problem.peak, live);
    problem.items[item].span.upper = problem.sections();
    live -= problem.items[item].size;
  }
  return problem;
}

std::vector<int64_t> Problem::floors() const {
  std::vector<int64_t> tops(sections());
  for (const auto &[span, size, offset] : items)
    for (int32_t section = span.lower; offset && section < span.upper; ++section)
      tops[section] = std::max(tops[section], offset->count + size);
  return tops;
}

std::vector<Problem> splitInTime(const Problem &problem) {
  std::vector<Problem> parts;
  std::vector<Block> blocks;
  int32_t reach = 0;
  for (size_t next = 1; next <= problem.items.size(); ++next) {
    const Item &item = problem.items[next - 1];
    blocks.push_back(item.asBlock());
    reach = std::max(reach, item.span.upper);
    if (next < problem.items.size() && problem.items[next].span.lower < reach)
      continue;
    for (size_t &origin : parts.emplace_back(makeProblem(blocks)).origins)
      origin = problem.origins[next - blocks.size() + origin];
    blocks.clear();
  }
  return parts;
}

Order orderByScore(llvm::ArrayRef<double> scores) {
  Order order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return scores[a] > scores[b]; });
  return order;
}

} // namespace memopt::solver::packing
