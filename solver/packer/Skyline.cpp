#include "solver/packer/Skyline.h"

#include "support/Ranges.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <queue>
#include <utility>

namespace memopt::solver::packing {
namespace {

constexpr int32_t kNone = std::numeric_limits<int32_t>::max();

/// The items not yet placed: a tournament tree over the items in order of their first section.
class Waiting {
public:
  Waiting(const Problem &problem, const Order &order)
      : leaves(std::bit_ceil(problem.items.size())), nodes(2 * leaves), firstItems(problem.firstItems) {
    for (int32_t rank = 0; rank < std::ssize(order); ++rank) {
      const int32_t upper = problem.items[order[rank]].span.upper;
      nodes[leaves + order[rank]] = {rank, upper, upper};
    }
    for (size_t node = leaves - 1; node > 0; --node)
      refresh(node);
  }

  /// The lowest rank of an item that lies within [lower, upper), or `kNone`.
  int32_t bestWithin(int32_t lower, int32_t upper) const {
    int32_t best = kNone;
    forEachCover(leaves + firstItems[lower], leaves + firstItems[upper],
                 [&](size_t node) { improve(node, upper, best); });
    return best;
  }

  void remove(int32_t item) {
    nodes[leaves + item] = {};
    for (size_t node = (leaves + item) / 2; node > 0 && refresh(node); node /= 2) {
    }
  }

private:
  struct Node {
    int32_t rank = kNone;       ///< Of the best item below,
    int32_t upper = kNone;      ///< and where that item ends.
    int32_t firstUpper = kNone; ///< The earliest end of any item below.
    friend bool operator==(const Node &, const Node &) = default;
  };

  /// Returns whether the node changed.
  bool refresh(size_t node) {
    const Node &left = nodes[2 * node], &right = nodes[2 * node + 1];
    Node merged = left.rank < right.rank ? left : right;
    merged.firstUpper = std::min(left.firstUpper, right.firstUpper);
    return std::exchange(nodes[node], merged) != merged;
  }

  void improve(size_t node, int32_t upper, int32_t &best) const {
    if (nodes[node].rank >= best || nodes[node].firstUpper > upper)
      return;
    if (nodes[node].upper <= upper) {
      best = nodes[node].rank;
      return;
    }
    improve(2 * node, upper, best);
    improve(2 * node + 1, upper, best);
  }

  size_t leaves;
  std::vector<Node> nodes;
  llvm::ArrayRef<int32_t> firstItems;
};

/// The top of what has been placed, as maximal flat stretches.
class Skyline {
public:
  struct Stretch {
    int32_t lower, upper;
    int64_t height;
  };

  explicit Skyline(llvm::ArrayRef<int64_t> floors)
      : ends(floors.size()), starts(floors.size() + 1), heights(floors.size()) {
    for (int32_t lower = 0, upper = 1; upper <= std::ssize(floors); ++upper)
      if (upper == std::ssize(floors) || floors[upper] != floors[lower])
        add({std::exchange(lower, upper), upper, floors[upper - 1]});
  }

  /// The caller must `raise` some part of the result.
  Stretch takeLowest() {
    while (true) {
      const auto [height, lower] = lowest.top();
      lowest.pop();
      if (heights[lower] == height)
        return {lower, ends[lower], height};
    }
  }

  int64_t lowerNeighbour(Stretch stretch) const {
    return std::min(heightBefore(stretch.lower), heightFrom(stretch.upper));
  }

  void raise(Stretch whole, Stretch part) {
    if (whole.lower < part.lower)
      add({whole.lower, part.lower, whole.height});
    if (part.upper < whole.upper)
      add({part.upper, whole.upper, whole.height});
    if (heightFrom(part.upper) == part.height) {
      heights[part.upper] = kMerged;
      part.upper = ends[part.upper];
    }
    if (heightBefore(part.lower) == part.height) {
      heights[part.lower] = kMerged;
      link(starts[part.lower], part.upper);
    } else {
      add(part);
    }
  }

private:
  static constexpr int64_t kMerged = -1, kWall = std::numeric_limits<int64_t>::max();

  int64_t heightBefore(int32_t section) const { return section == 0 ? kWall : heights[starts[section]]; }
  int64_t heightFrom(int32_t section) const { return section == std::ssize(ends) ? kWall : heights[section]; }

  void link(int32_t lower, int32_t upper) {
    ends[lower] = upper;
    starts[upper] = lower;
  }

  void add(Stretch stretch) {
    link(stretch.lower, stretch.upper);
    heights[stretch.lower] = stretch.height;
    lowest.emplace(stretch.height, stretch.lower);
  }

  std::vector<int32_t> ends, starts; ///< A stretch's `upper` by its `lower`, and the reverse.
  std::vector<int64_t> heights;      ///< By `lower`.
  using Entry = std::pair<int64_t, int32_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lowest; ///< Also holds merged stretches.
};

} // namespace

Layout fillSkyline(const Problem &problem, const Order &order) {
  constexpr int64_t kWorkPerItem = 500;
  Layout layout{.offsets = std::vector<int64_t>(order.size()), .work = kWorkPerItem * std::ssize(order)};
  if (problem.items.empty())
    return layout;
  Waiting waiting(problem, order);
  Skyline skyline(problem.floors());
  size_t placed = 0;
  const auto place = [&](int32_t index, int64_t offset) {
    layout.offsets[index] = offset;
    layout.height = std::max(layout.height, offset + problem.items[index].size);
    waiting.remove(index);
    ++placed;
  };
  for (const int32_t index : order)
    if (const std::optional<Bytes> given = problem.items[index].offset)
      place(index, given->count);
  while (placed < order.size()) {
    const Skyline::Stretch stretch = skyline.takeLowest();
    const int32_t rank = waiting.bestWithin(stretch.lower, stretch.upper);
    if (rank == kNone) {
      skyline.raise(stretch, {stretch.lower, stretch.upper, skyline.lowerNeighbour(stretch)});
      continue;
    }
    const Item &item = problem.items[order[rank]];
    skyline.raise(stretch, {item.span.lower, item.span.upper, stretch.height + item.size});
    place(order[rank], stretch.height);
  }
  return layout;
}

} // namespace memopt::solver::packing
