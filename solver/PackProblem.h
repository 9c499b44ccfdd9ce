/// \file
/// The form in which the packing algorithms see their blocks.
///
/// Time is reduced to sections: the moments at which a maximal set of blocks is live. Two blocks share a
/// section exactly if their lifetimes overlap.
#pragma once

#include "solver/Packer.h"

namespace memopt::solver::packing {

/// A block that takes room, live over the sections [lower, upper).
struct Item {
  int32_t lower = 0, upper = 0;
  int64_t size = 0;
};

struct Problem {
  std::vector<Item> items;     ///< Sorted by `lower`.
  std::vector<size_t> origins; ///< The block that each item stands for.
  std::vector<int64_t> loads;  ///< The bytes live in each section.
  int64_t peak = 0;

  int32_t sections() const { return static_cast<int32_t>(loads.size()); }
};

/// Item indices, the most preferred first.
using Order = std::vector<int32_t>;

struct Layout {
  std::vector<int64_t> offsets; ///< One for each item.
  int64_t height = 0;
};

/// Leaves out the blocks that have no size or no lifetime.
Problem makeProblem(llvm::ArrayRef<Block> blocks);

/// Highest score first; ties go to the lower index.
Order orderByScore(llvm::ArrayRef<double> scores);

} // namespace memopt::solver::packing
