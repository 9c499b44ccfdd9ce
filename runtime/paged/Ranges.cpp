#include "runtime/paged/Ranges.h"

#include "support/Failure.h"

namespace memopt::runtime {

FreeRanges::FreeRanges(Bytes arena, const LaneOrder &order) : order(order) {
  give({}, {arena.count / kAlignment.count * kAlignment.count}, {});
}

std::optional<Bytes> FreeRanges::take(Bytes size, Lane lane, Fences &fences) {
  auto best = ranges.end();
  int64_t bestDelay = INT64_MAX;
  for (auto first = ranges.begin(); first != ranges.end() && bestDelay > 0; ++first) {
    Bytes end = first->first;
    int64_t delay = 0;
    for (auto next = first; next != ranges.end() && next->first == end && end < first->first + size; ++next) {
      end += next->second.size;
      delay = std::max(delay, order.delay(lane, next->second.fences));
    }
    if (end >= first->first + size && delay < bestDelay)
      std::tie(best, bestDelay) = std::pair(first, delay);
  }
  if (best == ranges.end())
    return std::nullopt;

  const Bytes offset = best->first, end = offset + size;
  while (best != ranges.end() && best->first < end) {
    fences.merge(best->second.fences);
    if (const Bytes rest = best->first + best->second.size - end; rest > Bytes{})
      ranges.emplace(end, Range{rest, best->second.fences});
    best = ranges.erase(best);
  }
  free -= size;
  return offset;
}

void FreeRanges::give(Bytes offset, Bytes size, const Fences &fences) {
  if (size == Bytes{})
    return;
  free += size;
  // A range that a copy still uses stays apart, so that its neighbours do not have to wait for that copy.
  const auto ready = [this](Iterator range) { return order.delay(Lane::Compute, range->second.fences) == 0; };
  const auto range = ranges.emplace(offset, Range{size, fences}).first;
  if (!ready(range))
    return;
  if (std::next(range) != ranges.end() && ready(std::next(range)))
    joinWithNext(range);
  if (range != ranges.begin() && ready(std::prev(range)))
    joinWithNext(std::prev(range));
}

/// Returns `range` if they touch and were joined, and otherwise the next.
FreeRanges::Iterator FreeRanges::joinWithNext(Iterator range) {
  const auto next = std::next(range);
  if (next == ranges.end() || range->first + range->second.size != next->first)
    return next;
  range->second.size += next->second.size;
  range->second.fences.merge(next->second.fences);
  ranges.erase(next);
  return range;
}

void FreeRanges::coalesce() {
  for (auto range = ranges.begin(); range != ranges.end();)
    range = joinWithNext(range);
}

std::byte *SpillPool::take(Bytes size, Fences &fences) {
  for (auto &[start, slab] : slabs) {
    const Bytes offset = slab.parts.take(size);
    if (offset + size <= slab.size) {
      fences.merge(slab.fences);
      return start + offset.count;
    }
    slab.parts.give(offset);
  }
  const Bytes grown = std::max(aligned(size), slabSize);
  if (limit && allocated + grown > *limit)
    throw Failure("too little host memory: the tensors that do not fit on the device need more than " +
                      toString(std::max(*limit, Bytes{})),
                  "raise --budget or --host-budget, or use a smaller batch");
  Memory memory = device.allocateHost(grown);
  allocated += grown;
  std::byte *start = memory.get();
  slabs.emplace(start, Slab{std::move(memory), grown}).first->second.parts.take(size);
  return start;
}

void SpillPool::give(std::byte *start, const Fences &fences) {
  auto &[slabStart, slab] = *std::prev(slabs.upper_bound(start));
  slab.parts.give({start - slabStart});
  slab.fences.merge(fences);
}

} // namespace memopt::runtime
