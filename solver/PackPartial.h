/// \file
/// A layout that the search builds from the bottom up, with the bounds that show when it cannot be finished.
///
/// If any layout fits, one fits in which no item could move lower. Only those are built, so every item rests
/// on the ground or on another item.
///
/// Each section has a *floor*, below which nothing more is placed. A *valley* is a flat stretch of floor
/// whose neighbours are higher. An item is *ready* if it may still be placed on the highest floor of its
/// span.
#pragma once

#include "solver/PackProblem.h"

#include <optional>

namespace memopt::solver::packing {

/// The sections whose state alone rules out every way to finish.
struct Conflict {
  Span cause;
  std::optional<int32_t> overfull; ///< The section that ran out of room, if one did.
};

class PartialLayout {
public:
  PartialLayout(const Problem &problem, int64_t capacity);

  /// Takes every item out again. Of two items with one span that touch, the earlier in `order` will be below.
  void restart(const Order &order);
  int32_t rank(int32_t item) const { return ranks[item]; }

  /// The first valley at or after `section` that has items left to place; empty if there is none.
  Span nextValley(int32_t section);
  bool isCandidate(int32_t item, Span valley) const {
    return items[item].ready && problem.items[item].span.upper <= valley.upper;
  }
  bool hasSlack(int32_t section) const { return sections[section].floor + sections[section].load < capacity; }

  /// `valley` with the neighbours that items lead to: all that `defer` and `raise` depend on.
  Span surroundings(Span valley) const;

  /// Puts a candidate on the floor.
  std::optional<Conflict> place(int32_t item);
  /// Decides that a candidate lies higher than the floor.
  std::optional<Conflict> defer(int32_t item, Span valley);
  /// Gives up the room in a valley that has no candidate, up to its lower neighbour.
  std::optional<Conflict> raise(Span valley);

  size_t mark() const { return trail.size(); }
  void undoTo(size_t mark);

  /// Valid once no valley is left.
  Layout finished() const;

  int64_t work() const { return workDone; }

private:
  // All fields are of one type so that one trail can restore them.
  struct SectionState {
    int64_t floor = 0;
    int64_t load = 0;     ///< Of the items still to place.
    int64_t entering = 0; ///< How many of those are also live in the section before.
  };
  struct ItemState {
    int64_t floor = 0;     ///< The highest in its span; its offset once it is placed.
    int64_t minOffset = 0; ///< Above `floor` if it must rest on an item that is yet to come.
    int64_t ready = 1, placed = 0;
  };

  void set(int64_t &field, int64_t value);
  int64_t lowerNeighbour(Span valley) const;
  void requireSupport(int32_t item, Span valley);
  std::optional<Conflict> findOverfull(Span span);
  Span explainOverfull(int32_t section, int64_t limit);

  const Problem &problem;
  int64_t capacity;
  std::vector<std::vector<int32_t>> liveIn, overlapping; ///< Items, by section and by item.
  std::vector<int32_t> ranks;
  std::vector<int32_t>
      witnesses; ///< By section: the item that last showed that its load can start low enough.
  std::vector<SectionState> sections;
  std::vector<ItemState> items;
  std::vector<std::pair<int64_t *, int64_t>> trail;
  int64_t workDone = 0;
};

} // namespace memopt::solver::packing
