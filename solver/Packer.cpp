#include "solver/Packer.h"

#include "solver/PackGreedy.h"
#include "solver/PackSearch.h"

#include <utility>

namespace memopt::solver {
using namespace packing;

namespace {

constexpr double kWorkPerEffort = 5e8;
constexpr int64_t kPassWorkPerItem = 500;

/// `packQuickly` stops after this many passes, or within this fraction of the live peak.
constexpr int64_t kQuickPasses = 15, kCloseEnough = 1000;

/// A search is tried only if it can afford several descents, and if one descent's tables are of modest size.
constexpr int64_t kFewestDescents = 8, kLargestDescent = 100'000'000;

/// Stacks the blocks that overlap all others, which loses nothing, and returns the other blocks' problem.
/// Without them, the rest often falls into independent parts.
Problem stackPermanentBlocks(llvm::ArrayRef<Block> blocks, Packing &packing) {
  const Problem whole = makeProblem(blocks);
  std::vector<Block> rest(blocks.begin(), blocks.end());
  for (size_t i = 0; i < whole.items.size(); ++i) {
    if (whole.items[i].span.length() < whole.sections())
      continue;
    packing.offsets[whole.origins[i]] = packing.height;
    packing.height += std::exchange(rest[whole.origins[i]].size, Bytes{});
  }
  return makeProblem(rest);
}

/// Spends `work` on bringing the layout of `greedy` within `capacity`.
Layout squeeze(const Problem &part, GreedyPacker &greedy, int64_t capacity, int64_t &work) {
  const int64_t passWork = kPassWorkPerItem * std::ssize(part.items), descent = descentWork(part);
  const bool searchable = descent <= std::min(kLargestDescent, work / kFewestDescents);
  // Reordering gains most in its first passes, so a search that is affordable gets the larger share.
  const int64_t passes =
      searchable ? std::min(work / 4, descent * kFewestDescents) / passWork : work / passWork;
  work -= passWork * greedy.improve(capacity, passes);
  if (searchable && greedy.best().height > capacity)
    if (std::optional<Layout> found = searchLayout(part, capacity, work))
      return std::move(*found);
  return greedy.best();
}

Packing packWithin(llvm::ArrayRef<Block> blocks, Bytes capacity, int64_t work) {
  Packing packing{.offsets = std::vector<Bytes>(blocks.size())};
  const Problem problem = stackPermanentBlocks(blocks, packing);
  const Bytes base = packing.height;
  const int64_t room = (capacity - base).count;
  for (const Problem &part : splitInTime(problem)) {
    GreedyPacker greedy(part);
    greedy.improve(problem.peak + (base.count + problem.peak) / kCloseEnough, kQuickPasses);
    const bool worthSqueezing = problem.peak <= room && greedy.best().height > room && work > 0;
    const Layout layout = worthSqueezing ? squeeze(part, greedy, room, work) : greedy.best();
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
