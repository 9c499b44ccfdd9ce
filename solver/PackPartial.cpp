#include "solver/PackPartial.h"

#include <limits>

namespace memopt::solver::packing {
namespace {

constexpr int64_t kUnreachable = std::numeric_limits<int64_t>::max();

} // namespace

PartialLayout::PartialLayout(const Problem &problem, int64_t capacity)
    : problem(problem), capacity(capacity), liveIn(problem.sections()), overlapping(problem.items.size()),
      ranks(problem.items.size()), witnesses(problem.sections()), sections(problem.sections() + 1),
      items(problem.items.size()) {
  for (int32_t item = 0; item < std::ssize(items); ++item) {
    const auto [span, size] = problem.items[item];
    for (const int32_t earlier : liveIn[span.lower]) {
      overlapping[item].push_back(earlier);
      overlapping[earlier].push_back(item);
    }
    for (int32_t section = span.lower; section < span.upper; ++section) {
      liveIn[section].push_back(item);
      witnesses[section] = item;
      sections[section].load += size;
      sections[section].entering += section > span.lower;
    }
  }
}

void PartialLayout::restart(const Order &order) {
  undoTo(0);
  for (int32_t rank = 0; rank < std::ssize(order); ++rank)
    ranks[order[rank]] = rank;
}

Span PartialLayout::nextValley(int32_t section) {
  for (Span flat{section, section}; flat.lower < problem.sections(); flat.lower = flat.upper) {
    const SectionState &first = sections[flat.lower];
    flat.upper = flat.lower + 1;
    while (sections[flat.upper].entering && sections[flat.upper].floor == first.floor)
      ++flat.upper;
    workDone += flat.length();
    if (first.load > 0 && lowerNeighbour(flat) > first.floor)
      return flat;
  }
  return {};
}

Span PartialLayout::surroundings(Span valley) const {
  return {valley.lower - (sections[valley.lower].entering > 0),
          valley.upper + (sections[valley.upper].entering > 0)};
}

int64_t PartialLayout::lowerNeighbour(Span valley) const {
  // A neighbour that shares no item with the valley is as good as a wall.
  return std::min(sections[valley.lower].entering ? sections[valley.lower - 1].floor : kUnreachable,
                  sections[valley.upper].entering ? sections[valley.upper].floor : kUnreachable);
}

std::optional<Conflict> PartialLayout::place(int32_t item) {
  const auto [span, size] = problem.items[item];
  const int64_t top = items[item].floor + size;
  set(items[item].placed, 1);
  set(items[item].ready, 0);
  for (int32_t section = span.lower; section < span.upper; ++section) {
    SectionState &state = sections[section];
    set(state.floor, top);
    set(state.load, state.load - size);
    set(state.entering, state.entering - (section > span.lower));
  }

  Span affected = span;
  for (const int32_t other : overlapping[item]) {
    ItemState &state = items[other];
    if (state.placed || state.floor > top)
      continue;
    const bool mirrorsAnotherLayout = problem.items[other].span == span && ranks[other] < ranks[item];
    set(state.floor, top);
    set(state.ready, state.minOffset <= top && !mirrorsAnotherLayout);
    if (state.minOffset < top) {
      set(state.minOffset, top);
      affected.include(problem.items[other].span);
    }
  }
  workDone += span.length() + std::ssize(overlapping[item]);
  return findOverfull(affected);
}

std::optional<Conflict> PartialLayout::defer(int32_t item, Span valley) {
  const auto [span, size] = problem.items[item];
  // An identical item would only repeat what was tried with this one.
  for (const int32_t twin : problem.startingIn({span.lower, span.lower + 1}))
    if (items[twin].ready && problem.items[twin].span == span && problem.items[twin].size == size)
      requireSupport(twin, valley);
  return findOverfull(span);
}

std::optional<Conflict> PartialLayout::raise(Span valley) {
  const int64_t floor = lowerNeighbour(valley);
  if (floor == kUnreachable)
    return Conflict{valley};
  for (const int32_t item : problem.startingIn(valley)) {
    if (items[item].placed || problem.items[item].span.upper > valley.upper)
      continue;
    // The item could move down into the room given up, and that layout lies in another branch.
    if (items[item].floor + problem.items[item].size <= floor)
      return Conflict{surroundings(valley)};
    set(items[item].floor, floor);
    requireSupport(item, valley);
  }
  for (int32_t section = valley.lower; section < valley.upper; ++section)
    set(sections[section].floor, floor);
  return findOverfull(valley);
}

/// `item` lies within `valley` and rests on an item yet to come, so it is no lower than the lowest such top.
void PartialLayout::requireSupport(int32_t item, Span valley) {
  int64_t lowestTop = kUnreachable;
  for (const int32_t other : overlapping[item]) {
    if (items[other].placed)
      continue;
    // Higher floors further away are ignored, so that conflicts stay local.
    const auto [span, size] = problem.items[other];
    int64_t offset = items[item].floor;
    if (span.lower < valley.lower)
      offset = std::max(offset, sections[valley.lower - 1].floor);
    if (span.upper > valley.upper)
      offset = std::max(offset, sections[valley.upper].floor);
    lowestTop = std::min(lowestTop, offset + size);
  }
  workDone += std::ssize(overlapping[item]);
  set(items[item].ready, 0);
  set(items[item].minOffset, std::max(items[item].minOffset, lowestTop));
}

/// A section's load is stacked on the lowest of its items, so one of them must be able to go low enough.
std::optional<Conflict> PartialLayout::findOverfull(Span span) {
  workDone += span.length();
  for (int32_t section = span.lower; section < span.upper; ++section) {
    const int64_t limit = capacity - sections[section].load;
    const auto goesLowEnough = [&](int32_t item) {
      ++workDone;
      return !items[item].placed && items[item].minOffset <= limit;
    };
    if (sections[section].load == 0 || goesLowEnough(witnesses[section]))
      continue;
    const auto witness = std::ranges::find_if(liveIn[section], goesLowEnough);
    if (witness == liveIn[section].end())
      return Conflict{explainOverfull(section, limit), section};
    witnesses[section] = *witness;
  }
  return std::nullopt;
}

/// Each item left in `section` is kept above `limit` by a high floor on one side, or by its need for support.
Span PartialLayout::explainOverfull(int32_t section, int64_t limit) {
  int32_t left = section, right = section;
  while (left >= 0 && sections[left].floor <= limit)
    --left;
  while (right < problem.sections() && sections[right].floor <= limit)
    ++right;
  workDone += right - left + std::ssize(liveIn[section]);

  Span cause{section, section + 1};
  bool eitherSideWillDo = false;
  for (const int32_t item : liveIn[section]) {
    const Span span = problem.items[item].span;
    if (items[item].placed)
      continue;
    if (span.contains(left) && span.contains(right))
      eitherSideWillDo = true;
    else if (span.contains(left))
      cause.include({left, left + 1});
    else if (span.contains(right))
      cause.include({right, right + 1});
    else
      cause.include(span);
  }
  if (eitherSideWillDo && !cause.contains(left) && !cause.contains(right)) {
    const int32_t nearer = section - left < right - section ? left : right;
    cause.include({nearer, nearer + 1});
  }
  return cause;
}

void PartialLayout::set(int64_t &field, int64_t value) {
  trail.emplace_back(&field, field);
  field = value;
  ++workDone;
}

void PartialLayout::undoTo(size_t mark) {
  for (; trail.size() > mark; trail.pop_back())
    *trail.back().first = trail.back().second;
}

Layout PartialLayout::finished() const {
  Layout layout;
  for (size_t item = 0; item < items.size(); ++item) {
    layout.offsets.push_back(items[item].floor);
    layout.height = std::max(layout.height, items[item].floor + problem.items[item].size);
  }
  return layout;
}

} // namespace memopt::solver::packing
