/// \file
/// The host kernels' loops over one thread's block. Each instruction set's file instantiates them with its
/// own lanes; Formats.h explains those, and the linkage.
#pragma once

#include "runtime/optimizer/Elements.h"
#include "runtime/optimizer/Isa.h"
#include "runtime/optimizer/SlotBlocks.h"

namespace memopt::optimizer {
namespace {

/// Elements that fill one cache line of the narrowest array.
inline constexpr int64_t kLineElements = 32;

/// In elements. The hardware's prefetcher stops at each 4 KiB boundary, and there are five streams.
inline constexpr int64_t kPrefetchDistance = 512;

/// Fetches `kLineElements` into the second-level cache, which can have more misses in flight than the first.
template <class T> MEMOPT_INLINE void prefetchLines(const T *from) {
  for (size_t offset = 0; offset < kLineElements; offset += 64 / sizeof(T))
    __builtin_prefetch(from + offset, 0, 2);
}

/// Double precision is for checking results, not for speed, and has no vector code.
template <class FloatLanes, class Scalar>
using LanesFor = std::conditional_t<std::is_same_v<Scalar, float>, FloatLanes, ScalarLanes<Scalar>>;

template <class Lanes, class Updater> MEMOPT_INLINE void updateLine(const Updater &updater, int64_t index) {
  constexpr int64_t kVectors = kLineElements / Lanes::kWidth;
  // Start all of a line's divisions before the work that waits for them fills the core's scheduler.
  typename Lanes::Real weights[kVectors];
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < kVectors; ++vector)
    weights[vector] = updater.template advance<Lanes>(index + vector * Lanes::kWidth);
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < kVectors; ++vector)
    Codec<Lanes>::storeParameter(updater.weight, updater.master, index + vector * Lanes::kWidth,
                                 weights[vector]);
}

/// Fetches a line of each array but the slots.
template <class Rule, class Format, class Gradient>
MEMOPT_INLINE void prefetchParameter(const Updater<Rule, Format, Gradient> &updater, int64_t index) {
  prefetchLines(updater.weight + index);
  prefetchLines(updater.gradient + index);
  if constexpr (Format::kHasMaster)
    prefetchLines(updater.master + index);
}

template <class FloatLanes, class Rule, class Format, class Gradient>
[[gnu::flatten, gnu::noinline]] void updateLoop(const Update &work, int64_t index, int64_t end) {
  const auto updater = Updater<Rule, Format, Gradient>::of(work);
  for (; index + kLineElements <= end; index += kLineElements) {
    // What lies past the end belongs to another core.
    if (const int64_t ahead = index + kPrefetchDistance; ahead < end) {
      prefetchParameter(updater, ahead);
      updater.forEachSlot([&](int slot) { prefetchLines(updater.slots[slot] + ahead); });
    }
    updateLine<LanesFor<FloatLanes, typename Format::Scalar>>(updater, index);
  }
  for (; index < end; ++index)
    updater.updateOne(index);
}

/// The same for 8-bit slots. `index` starts a block.
template <class Lanes, class Rule, class Format, class Gradient>
[[gnu::flatten, gnu::noinline]] void updateEncodedLoop(const Update &work, int64_t index, int64_t end) {
  const auto whole = Updater<Rule, Format, Gradient>::of(work);
  const uint32_t seed = roundingSeed(work.settings->step);
  alignas(64) typename Format::Slot state[kMostSlots][kSlotBlockElements];
  auto updater = whole;
  for (int slot = 0; slot < kMostSlots; ++slot)
    updater.slots[slot] = state[slot];
  const auto blockAt = [&](int slot, int64_t element) {
    return static_cast<SlotBlock *>(work.slots[slot]) + element / kSlotBlockElements;
  };
  for (; index < end; index += kSlotBlockElements) {
    if (const int64_t ahead = index + kPrefetchDistance; ahead + kSlotBlockElements <= end) {
      prefetchParameter(whole, ahead);
      prefetchParameter(whole, ahead + kLineElements);
      whole.forEachSlot([&](int slot) { __builtin_prefetch(blockAt(slot, ahead), 0, 2); });
    }
    updater.weight = whole.weight + index;
    updater.gradient = whole.gradient + index;
    if constexpr (Format::kHasMaster)
      updater.master = whole.master + index;
    whole.forEachSlot([&](int slot) { decodeBlock<Lanes>(*blockAt(slot, index), state[slot]); });
    const int64_t count = end - index < kSlotBlockElements ? end - index : kSlotBlockElements;
    int64_t done = 0;
    for (; done + kLineElements <= count; done += kLineElements)
      updateLine<Lanes>(updater, done);
    for (; done < count; ++done)
      updater.updateOne(done);
    whole.forEachSlot([&](int slot) { encodeBlock<Lanes>(state[slot], seed, *blockAt(slot, index)); });
  }
}

template <class FloatLanes, class Format, class Target>
double collectLoop(const Collect &work, int64_t index, int64_t end) {
  using Scalar = typename Format::Scalar;
  using Lanes = LanesFor<FloatLanes, Scalar>;
  const auto *source = static_cast<const typename Format::Weight *>(work.source);
  auto *target = static_cast<Target *>(work.target);
  const bool add = work.accumulate && !work.controls->firstBatch;
  typename Lanes::Sum sums{};
  for (; index + Lanes::kWidth <= end; index += Lanes::kWidth)
    collectLanes<Lanes>(source + index, target + index, add, sums);
  double sum = Lanes::total(sums);
  for (; index < end; ++index)
    collectLanes<ScalarLanes<Scalar>>(source + index, target + index, add, sum);
  return sum;
}

template <class FloatLanes> void updateBlock(const Update &work, int64_t begin, int64_t end) {
  withLayout(work.format, work.wideGradient, [&](auto layout, auto gradient) {
    AllRules::with(work.settings->kind, [&](auto rule) {
      using Format = decltype(layout);
      if (!work.encodesSlots)
        updateLoop<FloatLanes, decltype(rule), Format, decltype(gradient)>(work, begin, end);
      else if constexpr (std::is_same_v<typename Format::Scalar, float>)
        updateEncodedLoop<FloatLanes, decltype(rule), Format, decltype(gradient)>(work, begin, end);
    });
  });
}

template <class FloatLanes> double collectBlock(const Collect &work, int64_t begin, int64_t end) {
  double sum = 0;
  withLayout(work.format, work.accumulate, [&](auto layout, auto target) {
    sum = collectLoop<FloatLanes, decltype(layout), decltype(target)>(work, begin, end);
  });
  return sum;
}

} // namespace
} // namespace memopt::optimizer
