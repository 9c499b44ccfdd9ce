/// \file
/// Spreads the host kernels over threads, in the chosen instruction set.
#include "runtime/optimizer/HostLoops.h"
#include "support/Parallel.h"
#include "support/Units.h"

#include <algorithm>
#include <cassert>
#include <limits>
#include <numeric>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace memopt::optimizer {
namespace {

using Floats = ScalarLanes<float>;

constexpr int64_t kConversionGrain = 1 << 16;

BlockKernels kernelsFor([[maybe_unused]] Isa isa) {
  assert(isa <= supportedIsa());
#ifdef __x86_64__
  if (isa != Isa::Portable)
    return isa == Isa::Avx512 ? kAvx512Kernels : kAvx2Kernels;
#endif
  return {updateBlock<Floats>, collectBlock<Floats>};
}

/// Blocks are long, since each starts with cold prefetchers, yet several per thread, so that all end
/// together.
int64_t updateGrain(int64_t count) {
  constexpr int64_t kBlocksPerThread = 4, kShortest = 2048, kLongest = 32768;
  const int64_t grain = divideUp(count, kBlocksPerThread * parallelThreads());
  return std::clamp(divideUp(grain, kShortest) * kShortest, kShortest, kLongest);
}

/// The moments of an element that gets no gradient, such as a rare token's embedding, decay into the
/// subnormal range and stick there, where each operation costs an Intel core over a hundred cycles. Results
/// below 2^-126 may become zero instead, provided that epsilon hides the root of such a second moment.
bool mayFlushSubnormals(const Update &work) {
  if (work.format == WeightFormat::F64)
    return false;
  const double largestLostRoot =
      std::sqrt(std::numeric_limits<float>::min() / work.settings->biasCorrection2);
  return largestLostRoot < work.settings->epsilon * 0x1p-25;
}

void runBlock(const BlockKernels &kernels, const Update &work, int64_t begin, int64_t end,
              [[maybe_unused]] bool flushSubnormals) {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  _mm_setcsr(flushSubnormals ? saved | _MM_FLUSH_ZERO_ON : saved);
  kernels.update(work, begin, end);
  _mm_setcsr(saved);
#else
  kernels.update(work, begin, end);
#endif
}

template <class Weight, class Master>
void narrowTo(int64_t count, const float *values, Weight *weight, Master *master) {
  parallelFor(count, kConversionGrain, [=](int64_t begin, int64_t end) {
    Weight unwantedWeight{};
    Master unwantedMaster{};
    for (int64_t index = begin; index < end; ++index)
      Codec<Floats>::storeParameter(weight ? weight + index : &unwantedWeight,
                                    master ? master + index : &unwantedMaster, 0, values[index]);
  });
}

template <class Weight, class Master>
void widenFrom(int64_t count, const Weight *weight, const Master *master, float *values) {
  parallelFor(count, kConversionGrain, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      values[index] =
          master ? Codec<Floats>::loadParameter(weight, master, index) : Codec<Floats>::load(weight + index);
  });
}

/// Calls `visit(block, decoded, inBlock, inRange, count)` for each block that a range of a slot touches.
template <class Block, class Visitor>
void forEachSlotBlock(WeightFormat format, Block *blocks, int64_t first, int64_t count, Visitor visit) {
  const int64_t firstBlock = first / kSlotBlockElements;
  withLayout(format, false, [&](auto layout, auto) {
    using Slot = typename decltype(layout)::Slot;
    if constexpr (!std::is_same_v<Slot, double>)
      parallelFor(divideUp(first + count, kSlotBlockElements) - firstBlock,
                  kConversionGrain / kSlotBlockElements, [&](int64_t begin, int64_t end) {
                    for (int64_t block = firstBlock + begin; block < firstBlock + end; ++block) {
                      const int64_t start = block * kSlotBlockElements, from = std::max(start, first);
                      Slot decoded[kSlotBlockElements];
                      decodeBlock<Floats>(blocks[block], decoded);
                      visit(blocks[block], decoded, from - start, from - first,
                            std::min(start + kSlotBlockElements, first + count) - from);
                    }
                  });
  });
}

} // namespace

void decodeSlot(WeightFormat format, const void *blocks, int64_t first, int64_t count, void *values) {
  forEachSlotBlock(format, static_cast<const SlotBlock *>(blocks), first, count,
                   [values]<class Slot>(const SlotBlock &, Slot *decoded, int64_t inBlock, int64_t inRange,
                                        int64_t length) {
                     std::copy_n(decoded + inBlock, length, static_cast<Slot *>(values) + inRange);
                   });
}

void encodeSlot(WeightFormat format, void *blocks, int64_t first, int64_t count, const void *values) {
  forEachSlotBlock(format, static_cast<SlotBlock *>(blocks), first, count,
                   [values]<class Slot>(SlotBlock &block, Slot *decoded, int64_t inBlock, int64_t inRange,
                                        int64_t length) {
                     std::copy_n(static_cast<const Slot *>(values) + inRange, length, decoded + inBlock);
                     encodeBlock<Floats>(decoded, 0, block);
                   });
}

void runOnHost(const Collect &work, Isa isa) {
  const BlockKernels kernels = kernelsFor(isa);
  // Each partial sum has its own range, so the result does not depend on the threads.
  const int64_t partials = partialCount(work.count);
  const int64_t span = divideUp(divideUp(work.count, partials), kLineElements) * kLineElements;
  constexpr int64_t kPartialsPerBlock = 4;
  parallelFor(partials, kPartialsPerBlock, [&](int64_t first, int64_t last) {
    for (int64_t partial = first; partial < last; ++partial)
      work.partials[partial] = kernels.collect(work, std::min(work.count, partial * span),
                                               std::min(work.count, (partial + 1) * span));
  });
}

void runOnHost(const Update &work, Isa isa) {
  if (work.stats && work.stats->skip)
    return;
  const BlockKernels kernels = kernelsFor(isa);
  const bool flushSubnormals = mayFlushSubnormals(work);
  parallelFor(work.count, updateGrain(work.count),
              [&](int64_t begin, int64_t end) { runBlock(kernels, work, begin, end, flushSubnormals); });
}

void runOnHost(const Collect &work) { runOnHost(work, defaultIsa()); }

void runOnHost(const Update &work) { runOnHost(work, defaultIsa()); }

void runOnHost(const Finish &work) {
  computeStats(std::accumulate(work.partials, work.partials + work.count, 0.0), *work.controls, *work.stats);
}

void narrow(WeightFormat format, int64_t count, const float *values, void *weight, void *master) {
  assert(elementSizes(format).master > 0);
  if (format == WeightFormat::SplitBF16)
    narrowTo(count, values, static_cast<BFloat16 *>(weight), static_cast<LowBits *>(master));
  else
    narrowTo(count, values, static_cast<Half *>(weight), static_cast<float *>(master));
}

void widen(WeightFormat format, int64_t count, const void *weight, const void *master, float *values) {
  assert(elementSizes(format).master > 0);
  if (format == WeightFormat::SplitBF16)
    widenFrom(count, static_cast<const BFloat16 *>(weight), static_cast<const LowBits *>(master), values);
  else
    widenFrom(count, static_cast<const Half *>(weight), static_cast<const float *>(master), values);
}

} // namespace memopt::optimizer
