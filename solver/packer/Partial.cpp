#include "solver/packer/Partial.h"

#include <limits>
#include <utility>

namespace memopt::solver::packing {
namespace {

constexpr int64_t kPlaced = std::numeric_limits<int64_t>::max(), kUnreachable = kPlaced - 1;

} // namespace

PartialLayout::PartialLayout(const Problem &problem)
    : problem(problem), liveIn(problem.sections()), ranks(problem.items.size()),
      sections(problem.sections() + 1), minOffsets(problem.items.size()), offsets(problem.items.size()) {
  std::vector<int32_t> live;
  for (int32_t section = 0; section < problem.sections(); ++section) {
    std::erase_if(live, [&](int32_t item) { return problem.items[item].span.upper <= section; });
    const auto entering = static_cast<int32_t>(live.size());
    for (const int32_t item : problem.startingIn({section, section + 1}))
      live.push_back(item);
    sections[section] = {.load = problem.loads[section], .entering = entering, .witness = live.back()};
    liveIn[section] = live;
    work += std::ssize(live);
  }
  const std::vector<int64_t> floors = problem.floors();
  if (std::ranges::all_of(floors, std::logical_not()))
    return;
  for (size_t item = 0; item < offsets.size(); ++item) {
    const auto &[span, size, given] = problem.items[item];
    minOffsets[item] = given ? kPlaced : *std::max_element(&floors[span.lower], &floors[span.upper - 1] + 1);
    offsets[item] = given.value_or(Bytes{}).count;
    if (given)
      setSections(span, 0, -size);
  }
  for (int32_t section = 0; section < problem.sections(); ++section)
    sections[section].floor = floors[section];
}

bool PartialLayout::isPlaced(int32_t item) const { return minOffsets[item] == kPlaced; }

template <typename Visit> void PartialLayout::forEachOverlapping(Span span, Visit visit) {
  const auto later = problem.startingIn({span.lower + 1, span.upper});
  for (const int32_t item : liveIn[span.lower])
    visit(item);
  for (const int32_t item : later)
    visit(item);
  work += static_cast<int64_t>(liveIn[span.lower].size() + later.size());
}

void PartialLayout::restart(const Order &order) {
  undoTo({});
  for (int32_t rank = 0; rank < std::ssize(order); ++rank)
    ranks[order[rank]] = rank;
}

Span PartialLayout::stretchAround(int32_t section) {
  const int64_t floor = sections[section].floor;
  Span flat{section, section + 1};
  while (sections[flat.lower].entering && sections[flat.lower - 1].floor == floor)
    --flat.lower;
  while (sections[flat.upper].entering && sections[flat.upper].floor == floor)
    ++flat.upper;
  work += flat.length();
  return flat;
}

Span PartialLayout::ambient(Span valley) const {
  return {valley.lower - (sections[valley.lower].entering > 0),
          valley.upper + (sections[valley.upper].entering > 0)};
}

int64_t PartialLayout::lowerNeighbour(Span valley) const {
  // A neighbour that shares no item with the valley is as good as a wall.
  return std::min(sections[valley.lower].entering ? sections[valley.lower - 1].floor : kUnreachable,
                  sections[valley.upper].entering ? sections[valley.upper].floor : kUnreachable);
}

std::optional<Conflict> PartialLayout::place(int32_t item) {
  const Span span = problem.items[item].span;
  const int64_t size = problem.items[item].size, top = minOffsets[item] + size;
  offsets[item] = minOffsets[item];
  steps.push_back({span, offsets[item], size});
  setMinOffset(item, kPlaced);
  setSections(span, top, -size);

  Span affected = span;
  forEachOverlapping(span, [&](int32_t other) {
    if (minOffsets[other] > top)
      return;
    const Span otherSpan = problem.items[other].span;
    const bool mirrorsAnotherLayout = otherSpan == span && ranks[other] < ranks[item];
    setMinOffset(other, top + mirrorsAnotherLayout);
    affected.include(otherSpan);
  });
  return findOverfull(affected);
}

std::optional<Conflict> PartialLayout::defer(int32_t item, Span valley) {
  const auto &[span, size, given] = problem.items[item];
  // An identical item would only repeat what was tried with this one.
  for (const int32_t twin : problem.startingIn({span.lower, span.lower + 1}))
    if (isCandidate(twin, valley) && problem.items[twin].span == span && problem.items[twin].size == size)
      requireSupport(twin, valley);
  return findOverfull(span);
}

std::optional<Conflict> PartialLayout::raise(Span valley) {
  const int64_t oldFloor = sections[valley.lower].floor, floor = lowerNeighbour(valley);
  if (floor == kUnreachable)
    return Conflict{valley};
  steps.push_back({valley, oldFloor, 0});
  setSections(valley, floor, 0);
  for (const int32_t item : problem.startingIn(valley)) {
    if (isPlaced(item) || problem.items[item].span.upper > valley.upper)
      continue;
    // The item could move down into the room given up, and that layout lies in another branch.
    if (oldFloor + problem.items[item].size <= floor)
      return Conflict{ambient(valley)};
    requireSupport(item, valley);
  }
  return findOverfull(valley);
}

void PartialLayout::forgive(Span span) {
  forEachOverlapping(span, [&](int32_t item) {
    if (isPlaced(item))
      return;
    const Span own = problem.items[item].span;
    const llvm::ArrayRef<Section> below(&sections[own.lower], own.length());
    const int64_t floor = std::ranges::max(below, {}, &Section::floor).floor;
    work += own.length();
    if (floor < minOffsets[item])
      setMinOffset(item, floor);
  });
}

/// `item` lies within `valley` and rests on an item yet to come, so it is no lower than the lowest such top.
void PartialLayout::requireSupport(int32_t item, Span valley) {
  int64_t lowestTop = kUnreachable;
  forEachOverlapping(problem.items[item].span, [&](int32_t other) {
    if (other == item || isPlaced(other))
      return;
    // Higher floors further away are ignored, so that conflicts stay local.
    const auto &[span, size, given] = problem.items[other];
    const int64_t offset = std::max(sections[std::max(span.lower, valley.lower - 1)].floor,
                                    sections[std::min(span.upper - 1, valley.upper)].floor);
    lowestTop = std::min(lowestTop, offset + size);
  });
  setMinOffset(item, std::max(minOffsets[item], lowestTop));
}

/// A section's load is stacked on the lowest of its items, so one of them must be able to go low enough.
std::optional<Conflict> PartialLayout::findOverfull(Span span) {
  work += span.length();
  for (int32_t index = span.lower; index < span.upper; ++index) {
    Section &section = sections[index];
    const int64_t limit = capacity - section.load;
    if (minOffsets[section.witness] <= limit || section.load == 0)
      continue;
    work += std::ssize(liveIn[index]);
    // The lowest item is likely to serve longest.
    section.witness = std::ranges::min(liveIn[index], {}, [&](int32_t item) { return minOffsets[item]; });
    if (minOffsets[section.witness] > limit)
      return Conflict{explainOverfull(index, limit), index};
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
  work += right - left + std::ssize(liveIn[section]);

  Span cause{section, section + 1};
  bool eitherSideWillDo = false;
  for (const int32_t item : liveIn[section]) {
    const Span span = problem.items[item].span;
    if (isPlaced(item))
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

void PartialLayout::setMinOffset(int32_t item, int64_t offset) {
  oldBounds.emplace_back(item, std::exchange(minOffsets[item], offset));
  work += 2;
}

void PartialLayout::setSections(Span span, int64_t floor, int64_t addedLoad) {
  const int32_t addedItems = (addedLoad > 0) - (addedLoad < 0);
  for (int32_t section = span.lower; section < span.upper; ++section) {
    sections[section].floor = floor;
    sections[section].load += addedLoad;
    sections[section].entering += addedItems;
  }
  sections[span.lower].entering -= addedItems;
  work += span.length();
}

void PartialLayout::undoTo(Mark mark) {
  for (; steps.size() > mark.steps; steps.pop_back())
    setSections(steps.back().span, steps.back().floor, steps.back().size);
  for (; oldBounds.size() > mark.bounds; oldBounds.pop_back())
    minOffsets[oldBounds.back().first] = oldBounds.back().second;
}

Layout PartialLayout::finished() const {
  Layout layout{.offsets = offsets};
  for (size_t item = 0; item < offsets.size(); ++item)
    layout.height = std::max(layout.height, offsets[item] + problem.items[item].size);
  return layout;
}

} // namespace memopt::solver::packing
