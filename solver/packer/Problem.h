/// \file
/// The form in which the packing algorithms see their blocks.
///
/// Time is reduced to sections: the moments at which a maximal set of blocks is live. Two blocks share a
/// section exactly if their lifetimes overlap.
#pragma once

#include "solver/packer/Packer.h"

#include <llvm/ADT/Sequence.h>

#include <algorithm>
#include <random>

namespace memopt::solver::packing {

/// The sections [lower, upper).
struct Span {
  int32_t lower = 0, upper = 0;

  friend bool operator==(Span, Span) = default;
  int32_t length() const { return upper - lower; }
  bool overlaps(Span other) const { return lower < other.upper && other.lower < upper; }
  bool contains(int32_t section) const { return lower <= section && section < upper; }
  void include(Span other) { *this = {std::min(lower, other.lower), std::max(upper, other.upper)}; }
};

/// A block that takes room.
struct Item {
  Span span;
  int64_t size = 0;
  std::optional<Bytes> offset; ///< As in `Block`.

  Block asBlock() const { return {span.lower, span.upper, {size}, offset}; }
};

struct Problem {
  std::vector<Item> items;         ///< Sorted by first section.
  std::vector<size_t> origins;     ///< The block that each item stands for.
  std::vector<int64_t> loads;      ///< The bytes live in each section.
  std::vector<int32_t> firstItems; ///< The first item to start in each section, then the number of items.
  int64_t peak = 0;

  int32_t sections() const { return static_cast<int32_t>(loads.size()); }

  /// Per section, the top of the items whose offsets are given. Only first fit uses the holes among those.
  std::vector<int64_t> floors() const;

  /// The indices of the items that start within `span`.
  auto startingIn(Span span) const { return llvm::seq(firstItems[span.lower], firstItems[span.upper]); }
};

/// Item indices, the most preferred first.
using Order = std::vector<int32_t>;

struct Layout {
  std::vector<int64_t> offsets; ///< One for each item.
  int64_t height = 0;
  int64_t work = 0; ///< What it took to find. A unit is about one look at an item or a section.
};

/// Leaves out the blocks that have no size or no lifetime.
Problem makeProblem(llvm::ArrayRef<Block> blocks);

/// Problems that can be packed separately, since no item is live in two of them.
/// Their `origins` are those of `problem`.
std::vector<Problem> splitInTime(const Problem &problem);

/// In [0, 1). Unlike the standard distributions, this is the same in every standard library.
inline double uniform(std::mt19937 &random) { return static_cast<double>(random()) * 0x1p-32; }

/// Highest score first; ties go to the lower index.
Order orderByScore(llvm::ArrayRef<double> scores);

} // namespace memopt::solver::packing
