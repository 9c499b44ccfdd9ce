#include "solver/packer/Packer.h"

#include "solver/packer/FirstFit.h"
#include "solver/packer/Greedy.h"
#include "solver/packer/Search.h"

#include <utility>

namespace memopt::solver {
using namespace packing;

namespace {

constexpr double kWorkPerEffort = 8e8, kQuickWork = 2.5e8;

/// `packQuickly` stops within this fraction of the live peak.
constexpr int64_t kCloseEnough = 250;

/// Keeps a search's tables to a few hundred megabytes at worst.
constexpr int64_t kLargestDescent = 500'000'000;

constexpr int64_t kQuickDescents = 6, kSqueezeDescents = 30;

template <typename Keep> Problem select(const Problem &problem, Keep keep) {
  std::vector<Block> blocks;
  for (const Item &item : problem.items)
    blocks.push_back(keep(item) ? item.asBlock() : Block{});
  return makeProblem(blocks);
}

/// Leaves out the *dust*: small items that together hardly add to the peak, but would slow a search as any
/// do.
Problem removeDust(const Problem &problem) {
  const int64_t negligible = problem.peak / 500;
  int64_t largest = negligible;
  while (select(problem, [&](const Item &item) { return item.size <= largest && !item.offset; }).peak >
         negligible)
    largest /= 4;
  return select(problem, [&](const Item &item) { return item.size > largest || item.offset; });
}

/// Shares work among the greedy passes and the two searches, for one independent part of a problem.
class PartPacker {
public:
  explicit PartPacker(const Problem &problem) : problem(problem), greedy(problem) {}

  /// Aims at `goal`, but stops short of `allowance` where more work seldom pays.
  void lowerQuickly(int64_t goal, int64_t allowance) {
    constexpr int64_t kFirstPasses = 4, kLaterPasses = 12;
    const int64_t pass = greedy.best().work;
    // Even the largest problem gets a pass of first fit, which can be far better than the skyline.
    allowance -= greedy.improve(goal, std::clamp(allowance / 4, pass, kFirstPasses * pass));
    allowance -= searchRoughly(goal, allowance, kQuickDescents);
    if (best().height > goal)
      greedy.improve(goal, std::min(allowance, kLaterPasses * pass));
  }

  /// Stops only when within `capacity`, out of `allowance`, or sure of failure. Returns the work done.
  int64_t squeeze(int64_t capacity, int64_t allowance) {
    constexpr int64_t kFewestExactDescents = 4;
    const bool exact = descentWork(problem) <= std::min(kLargestDescent, allowance / kFewestExactDescents);
    int64_t work = searchRoughly(capacity, exact ? allowance / 2 : allowance, kSqueezeDescents);
    if (best().height <= capacity)
      return work;
    if (!exact)
      return work + greedy.improve(capacity, allowance - work);
    LayoutSearch search(problem);
    if (std::optional<Layout> found = search.fit(capacity, allowance - work))
      searched = std::move(found);
    return work + search.work();
  }

  const Layout &best() const {
    return searched && searched->height < greedy.best().height ? *searched : greedy.best();
  }

private:
  /// Returns the work done, which is none if `allowance` is too little for one descent.
  int64_t searchRoughly(int64_t goal, int64_t allowance, int64_t descents) {
    if (best().height <= goal || allowance <= 0)
      return 0;
    if (!coarse)
      coarse = removeDust(problem);
    const int64_t descent = descentWork(*coarse);
    if (coarse->items.empty() || descent > std::min(kLargestDescent, allowance))
      return 0;
    allowance = std::min(allowance, descents * descent);

    const int64_t before = rough ? rough->work() : 0;
    if (!rough)
      rough.emplace(*coarse);
    const int64_t target = std::max(coarse->peak, goal - (problem.peak - coarse->peak));
    int64_t dusting = 0;
    const auto work = [&] { return rough->work() - before + dusting; };
    // A start that is too tight ends higher than one halfway to what is known to be possible.
    for (int64_t start = target; best().height > goal && work() < allowance;
         start = std::max(target, (coarse->peak + best().height) / 2)) {
      const std::optional<Layout> found = rough->fitRoughly(start, best().height, allowance - work());
      if (!found)
        continue;
      Layout whole = addDust(*found);
      dusting += whole.work;
      if (whole.height < best().height)
        searched = std::move(whole);
    }
    return work();
  }

  /// First fit in order of offset lifts no item above where it was. The dust then goes into the holes.
  Layout addDust(const Layout &ofCoarse) const {
    std::vector<double> scores;
    for (const Item &item : problem.items)
      scores.push_back(static_cast<double>(item.size - problem.peak - ofCoarse.height));
    for (size_t i = 0; i < coarse->items.size(); ++i)
      scores[coarse->origins[i]] = -static_cast<double>(ofCoarse.offsets[i]);
    return fitFirst(problem, orderByScore(scores));
  }

  const Problem &problem;
  GreedyPacker greedy;
  std::optional<Layout> searched;
  std::optional<Problem> coarse;     ///< Without the dust. Its `origins` are items of `problem`.
  std::optional<LayoutSearch> rough; ///< Of `coarse`.
};

/// Stacks the blocks that overlap all others, which loses nothing, and returns the other blocks' problem.
/// Without them, the rest often falls into independent parts.
Problem stackPermanentBlocks(llvm::ArrayRef<Block> blocks, Packing &packing) {
  Problem whole = makeProblem(blocks);
  if (std::ranges::any_of(blocks, [](const Block &block) { return block.offset.has_value(); }))
    return whole;
  std::vector<Block> rest(blocks.begin(), blocks.end());
  for (size_t i = 0; i < whole.items.size(); ++i) {
    if (whole.items[i].span.length() < whole.sections())
      continue;
    packing.offsets[whole.origins[i]] = packing.height;
    packing.height += std::exchange(rest[whole.origins[i]].size, Bytes{});
  }
  return makeProblem(rest);
}

Packing packWithin(llvm::ArrayRef<Block> blocks, Bytes capacity, int64_t work) {
  Packing packing{.offsets = std::vector<Bytes>(blocks.size())};
  const Problem problem = stackPermanentBlocks(blocks, packing);
  const Bytes base = packing.height;
  const int64_t room = (capacity - base).count;
  for (const Problem &part : splitInTime(problem)) {
    const double share = static_cast<double>(part.items.size()) / static_cast<double>(problem.items.size());
    PartPacker packer(part);
    packer.lowerQuickly(problem.peak + problem.peak / kCloseEnough, static_cast<int64_t>(share * kQuickWork));
    if (problem.peak <= room && work > 0)
      work -= packer.squeeze(room, work);
    const Layout &layout = packer.best();
    for (size_t i = 0; i < part.items.size(); ++i)
      packing.offsets[part.origins[i]] = base + Bytes{layout.offsets[i]};
    packing.height = std::max(packing.height, base + Bytes{layout.height});
  }
  return packing;
}

} // namespace

Bytes livePeak(llvm::ArrayRef<Block> blocks) { return {makeProblem(blocks).peak}; }

Packing packQuickly(llvm::ArrayRef<Block> blocks) { return packWithin(blocks, Bytes{}, 0); }

Packing pack(llvm::ArrayRef<Block> blocks, Bytes capacity, double effort) {
  constexpr double kEndlessWork = 1e18;
  return packWithin(blocks, capacity,
                    static_cast<int64_t>(std::clamp(effort * kWorkPerEffort, 0.0, kEndlessWork)));
}

} // namespace memopt::solver
