#include "solver/packer/FirstFit.h"

#include "support/Ranges.h"

#include <llvm/ADT/SmallVector.h>

#include <bit>

namespace memopt::solver::packing {
namespace {

struct Range {
  int64_t begin, end;
};

/// Sorted, and merged wherever they touch, so a dense stack of items is a single range.
using Ranges = llvm::SmallVector<Range, 1>;

/// Returns whether `ranges` changed.
bool insert(Ranges &ranges, Range range) {
  Range *first =
      std::partition_point(ranges.begin(), ranges.end(), [&](Range r) { return r.end < range.begin; });
  if (first == ranges.end() || first->begin > range.end) {
    ranges.insert(first, range);
    return true;
  }
  if (first->begin <= range.begin && range.end <= first->end)
    return false;
  Range *last = first;
  for (; last != ranges.end() && last->begin <= range.end; ++last)
    range = {std::min(range.begin, last->begin), std::max(range.end, last->end)};
  *first = range;
  ranges.erase(first + 1, last);
  return true;
}

/// The addresses in use, as a segment tree over the sections.
class Occupancy {
public:
  explicit Occupancy(int32_t sections)
      : leaves(std::bit_ceil(static_cast<size_t>(sections))), nodes(2 * leaves) {}

  int64_t lowestHole(const Item &item) {
    obstacles.clear();
    const auto avoid = [&](const Ranges &ranges) {
      if (!ranges.empty())
        obstacles.emplace_back(ranges);
    };
    // An item that overlaps this one is filed at, below or above a node that covers part of its span.
    size_t left = leaves + item.span.lower, right = leaves + item.span.upper - 1;
    while (left > 1) {
      left /= 2, right /= 2;
      avoid(nodes[left].throughout);
      if (right != left)
        avoid(nodes[right].throughout);
    }
    forEachCover(leaves + item.span.lower, leaves + item.span.upper,
                 [&](size_t node) { avoid(nodes[node].sometime); });
    return lowestHoleAmongObstacles(item.size);
  }

  void take(Span span, Range range) {
    forEachCover(leaves + span.lower, leaves + span.upper, [&](size_t node) {
      if (node < leaves)
        insert(nodes[node].throughout, range);
      // What a node's `sometime` holds, its ancestors' hold too.
      while (node > 0 && insert(nodes[node].sometime, range))
        node /= 2;
    });
  }

  int64_t rangesSeen = 0;

private:
  struct Node {
    Ranges throughout; ///< Of the items filed here, which are live in all of this node's sections.
    Ranges sometime;   ///< Of the items filed here or below.
  };

  int64_t lowestHoleAmongObstacles(int64_t size) {
    int64_t offset = 0;
    for (int64_t tried = -1; tried != offset;) {
      tried = offset;
      rangesSeen += std::ssize(obstacles);
      for (llvm::ArrayRef<Range> &ranges : obstacles)
        for (; !ranges.empty() && ranges.front().begin < offset + size; ranges = ranges.drop_front()) {
          offset = std::max(offset, ranges.front().end);
          ++rangesSeen;
        }
    }
    return offset;
  }

  size_t leaves;
  std::vector<Node> nodes;
  std::vector<llvm::ArrayRef<Range>> obstacles;
};

} // namespace

Layout fitFirst(const Problem &problem, const Order &order) {
  Layout layout{.offsets = std::vector<int64_t>(problem.items.size())};
  Occupancy occupancy(problem.sections());
  Order givenFirst = order;
  std::stable_partition(givenFirst.begin(), givenFirst.end(),
                        [&](int32_t index) { return problem.items[index].offset.has_value(); });
  for (const int32_t index : givenFirst) {
    const Item &item = problem.items[index];
    const int64_t offset = item.offset ? item.offset->count : occupancy.lowestHole(item);
    occupancy.take(item.span, {offset, offset + item.size});
    layout.offsets[index] = offset;
    layout.height = std::max(layout.height, offset + item.size);
  }
  constexpr int64_t kWorkPerItem = 500, kWorkPerRange = 4;
  layout.work = kWorkPerItem * std::ssize(order) + kWorkPerRange * occupancy.rangesSeen;
  return layout;
}

} // namespace memopt::solver::packing
