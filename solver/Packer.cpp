#include "solver/Packer.h"

#include "solver/PackSkyline.h"

#include <cmath>

namespace memopt::solver {
using namespace packing;

Bytes livePeak(llvm::ArrayRef<Block> blocks) { return {makeProblem(blocks).peak}; }

Packing packQuickly(llvm::ArrayRef<Block> blocks) {
  const Problem problem = makeProblem(blocks);
  Layout best;
  for (double sizeWeight : {0.01, 0.5, 1.0, 100.0}) {
    std::vector<double> scores;
    for (const Item &item : problem.items)
      scores.push_back(std::log(item.upper - item.lower) + sizeWeight * std::log(item.size));
    Layout layout = fillSkyline(problem, orderByScore(scores));
    if (best.offsets.empty() || layout.height < best.height)
      best = std::move(layout);
  }
  Packing packing{std::vector<Bytes>(blocks.size()), {best.height}};
  for (size_t i = 0; i < problem.items.size(); ++i)
    packing.offsets[problem.origins[i]] = {best.offsets[i]};
  return packing;
}

Packing pack(llvm::ArrayRef<Block> blocks, Bytes, double) { return packQuickly(blocks); }

} // namespace memopt::solver
