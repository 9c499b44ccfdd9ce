/// \file
/// The CUDA kernels. A thread moves a pack of neighbouring elements into registers, applies the shared
/// arithmetic there, and moves it back. A pack is 16 bytes of the widest array, so every access coalesces.
#include "runtime/optimizer/Elements.h"
#include "runtime/optimizer/Launch.cuh"
#include "runtime/optimizer/SlotBlocks.h"

#include <algorithm>
#include <cassert>

namespace memopt::optimizer {
namespace {

constexpr int kWarp = 32;
constexpr int kUpdateThreads = 256, kCollectThreads = 512, kFinishThreads = 1024;

template <class... Types> constexpr int kPackLength = 16 / std::max({sizeof(Types)...});

/// `Whole` packs are full and aligned, and move in one access. Others move their first `length` elements.
template <class T, int Length> struct alignas(sizeof(T) * Length) Pack {
  T values[Length];

  static bool fits(const void *array) { return reinterpret_cast<uintptr_t>(array) % sizeof(Pack) == 0; }

  template <bool Whole> MEMOPT_INLINE void read(const T *from, int length) {
    if constexpr (Whole) {
      *this = bitCast<Pack>(*reinterpret_cast<const Word *>(from));
    } else {
#pragma unroll
      for (int index = 0; index < Length; ++index)
        if (index < length)
          values[index] = from[index];
    }
  }

  template <bool Whole> MEMOPT_INLINE void write(T *to, int length) const {
    if constexpr (Whole) {
      *reinterpret_cast<Word *>(to) = bitCast<Word>(*this);
    } else {
#pragma unroll
      for (int index = 0; index < Length; ++index)
        if (index < length)
          to[index] = values[index];
    }
  }

private:
  using Word = std::conditional_t<sizeof(T) * Length == 16, uint4, uint2>;
};

/// One row of a kernel's grid. The row's further blocks do nothing.
template <class Work> struct Row {
  Work work;
  unsigned blocks;
  bool aligned;
};

template <class Work> struct Rows { Row<Work> rows[kMostInKernel]; };

template <class Work, class MakeRow>
void queueRows(const char *name, void (*kernel)(Rows<Work>), const Work *works, size_t count, int threads,
               void *stream, MakeRow makeRow) {
  assert(count <= kMostInKernel);
  Rows<Work> all{};
  dim3 grid(1, count);
  for (size_t index = 0; index < count; ++index) {
    all.rows[index] = makeRow(works[index]);
    grid.x = std::max(grid.x, all.rows[index].blocks);
  }
  queueKernel(name, kernel, grid, threads, stream, all);
}

/// Calls `visit(whole, first, length)` for this thread's packs. Which those are does not depend on `aligned`.
template <int Length, class Visitor>
MEMOPT_INLINE void forEachPack(int64_t count, unsigned blocks, bool aligned, Visitor visit) {
  const int64_t stride = int64_t{blocks} * blockDim.x * Length;
  int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * Length;
  if (aligned)
    for (; first + Length <= count; first += stride)
      visit(std::true_type{}, first, Length);
  for (; first < count; first += stride)
    visit(std::false_type{}, first, count - first < Length ? static_cast<int>(count - first) : Length);
}

MEMOPT_INLINE double warpSum(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_down_sync(0xFFFFFFFF, value, distance);
  return value;
}

/// Adds in a fixed order. Only thread 0 gets the result.
template <int Threads> MEMOPT_INLINE double blockSum(double value) {
  __shared__ double warpSums[Threads / kWarp];
  value = warpSum(value);
  if (threadIdx.x % kWarp == 0)
    warpSums[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x < kWarp)
    value = warpSum(threadIdx.x < Threads / kWarp ? warpSums[threadIdx.x] : 0);
  return value;
}

/// One block per partial sum.
template <class Source, class Target, class Scalar, int Length>
__global__ void __launch_bounds__(kCollectThreads) collectKernel(const __grid_constant__ Rows<Collect> all) {
  const Row<Collect> &row = all.rows[blockIdx.y];
  if (blockIdx.x >= row.blocks)
    return;
  const Collect work = row.work;
  const auto *sources = static_cast<const Source *>(work.source);
  auto *targets = static_cast<Target *>(work.target);
  const bool add = work.accumulate && !work.controls->firstBatch;
  double sum = 0;
  forEachPack<Length>(work.count, row.blocks, row.aligned, [&](auto whole, int64_t first, int length) {
    constexpr bool kWhole = decltype(whole)::value;
    // The zeros that pad a short pack add nothing to the sum.
    Pack<Source, Length> source{};
    Pack<Target, Length> target{};
    source.template read<kWhole>(sources + first, length);
    if (add)
      target.template read<kWhole>(targets + first, length);
#pragma unroll
    for (int index = 0; index < Length; ++index)
      collectLanes<ScalarLanes<Scalar>>(source.values + index, target.values + index, add, sum);
    if (work.source != work.target)
      target.template write<kWhole>(targets + first, length);
  });
  sum = blockSum<kCollectThreads>(sum);
  if (threadIdx.x == 0)
    work.partials[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kFinishThreads) finishKernel(Finish work) {
  double sum = 0;
#pragma unroll 8
  for (int64_t index = threadIdx.x; index < work.count; index += kFinishThreads)
    sum += work.partials[index];
  sum = blockSum<kFinishThreads>(sum);
  if (threadIdx.x == 0)
    computeStats(sum, *work.controls, *work.stats);
}

/// One pack of each of an update's arrays.
template <class Format, class Gradient> struct UpdatePacks {
  static constexpr int kLength = kPackLength<typename Format::Slot, Gradient>;
  using Master = std::conditional_t<Format::kHasMaster, typename Format::Master, typename Format::Weight>;

  Pack<typename Format::Weight, kLength> weight;
  Pack<Gradient, kLength> gradient;
  Pack<typename Format::Slot, kLength> slots[kMostSlots];
  Pack<Master, kLength> master;

  static bool fit(const Update &work) {
    return decltype(weight)::fits(work.weight) && decltype(gradient)::fits(work.gradient) &&
           (work.encodesSlots ||
            std::all_of(work.slots, work.slots + kMostSlots, Pack<typename Format::Slot, kLength>::fits)) &&
           (!Format::kHasMaster || decltype(master)::fits(work.master));
  }

  /// With `Encoded`, the caller fills and stores `slots`.
  template <bool Whole, bool Encoded, class Rule>
  MEMOPT_INLINE void update(const Updater<Rule, Format, Gradient> &inMemory, int64_t index, int length) {
    Updater<Rule, Format, Gradient> inRegisters = inMemory;
    inRegisters.weight = weight.values;
    inRegisters.gradient = gradient.values;
    inRegisters.master = master.values;
    gradient.template read<Whole>(inMemory.gradient + index, length);
    weight.template read<Whole>(inMemory.weight + index, length);
    if constexpr (Format::kHasMaster)
      master.template read<Whole>(inMemory.master + index, length);
    for (int slot = 0; slot < kMostSlots; ++slot)
      inRegisters.slots[slot] = slots[slot].values;
    if constexpr (!Encoded)
      inMemory.forEachSlot(
          [&](int slot) { slots[slot].template read<Whole>(inMemory.slots[slot] + index, length); });
#pragma unroll
    for (int lane = 0; lane < kLength; ++lane)
      inRegisters.updateOne(lane);
    weight.template write<Whole>(inMemory.weight + index, length);
    if constexpr (Format::kHasMaster)
      master.template write<Whole>(inMemory.master + index, length);
    if constexpr (!Encoded)
      inMemory.forEachSlot(
          [&](int slot) { slots[slot].template write<Whole>(inMemory.slots[slot] + index, length); });
  }
};

/// Reads the pack that starts at element `first` of an 8-bit slot.
template <class Slot, int Length>
MEMOPT_INLINE void decodePack(const void *slot, int64_t first, Pack<Slot, Length> &pack) {
  const SlotBlock &block = static_cast<const SlotBlock *>(slot)[first / kSlotBlockElements];
  const auto *words = reinterpret_cast<const uint32_t *>(block.codes + first % kSlotBlockElements);
#pragma unroll
  for (int index = 0; index < Length; ++index)
    Codec<ScalarLanes<float>>::store(
        pack.values + index,
        bitCast<float>(decodeElement<uint32_t>(words[index / 4] >> index % 4 * 8 & 0xFF, block.header)));
}

/// Writes it back. The neighbouring threads that hold the rest of its block must call this too.
template <class Slot, int Length>
MEMOPT_INLINE void encodePack(const Pack<Slot, Length> &pack, uint32_t seed, void *slot, int64_t first) {
  constexpr int kGroup = kSlotBlockElements / Length;
  const unsigned group = ((1U << kGroup) - 1) << (threadIdx.x % kWarp / kGroup * kGroup);
  uint32_t bits[Length], points[Length], allBits = 0, largest = 0;
#pragma unroll
  for (int index = 0; index < Length; ++index) {
    allBits |= bits[index] = bitCast<uint32_t>(Codec<ScalarLanes<float>>::load(pack.values + index));
    largest = max(largest,
                  points[index] = gridPoint<uint32_t>(bits[index], first % kSlotBlockElements + index, seed));
  }
#pragma unroll
  for (int distance = kGroup / 2; distance > 0; distance /= 2)
    largest = max(largest, __shfl_xor_sync(group, largest, distance));
  const uint32_t header = headerFor(largest, __any_sync(group, allBits >> 31) != 0);
  __syncwarp(group); // All have read the old header.

  SlotBlock &block = static_cast<SlotBlock *>(slot)[first / kSlotBlockElements];
  if (first % kSlotBlockElements == 0)
    block.header = header;
  uint32_t words[Length / 4]{};
#pragma unroll
  for (int index = 0; index < Length; ++index)
    words[index / 4] |= encodeElement(points[index], bits[index], header) << index % 4 * 8;
#pragma unroll
  for (int word = 0; word < Length / 4; ++word)
    reinterpret_cast<uint32_t *>(block.codes + first % kSlotBlockElements)[word] = words[word];
}

/// Threads beyond the end of the last block's elements still take part in finding its scale.
template <class Rule, class Format, class Gradient>
MEMOPT_INLINE void updateEncoded(const Updater<Rule, Format, Gradient> &updater, const Row<Update> &row) {
  using Packs = UpdatePacks<Format, Gradient>;
  const Update &work = row.work;
  const int64_t padded = (work.count + kSlotBlockElements - 1) / kSlotBlockElements * kSlotBlockElements;
  const uint32_t seed = roundingSeed(work.settings->step);
  forEachPack<Packs::kLength>(padded, row.blocks, false, [&](auto, int64_t first, int) {
    Packs packs{};
    updater.forEachSlot([&](int slot) { decodePack(updater.slots[slot], first, packs.slots[slot]); });
    if (const int64_t left = work.count - first; row.aligned && left >= Packs::kLength)
      packs.template update<true, true>(updater, first, Packs::kLength);
    else if (left > 0)
      packs.template update<false, true>(updater, first,
                                         left < Packs::kLength ? static_cast<int>(left) : Packs::kLength);
    updater.forEachSlot([&](int slot) { encodePack(packs.slots[slot], seed, updater.slots[slot], first); });
  });
}

template <class Rule, class Format, class Gradient, bool Encoded>
MEMOPT_INLINE void updateWith(const Row<Update> &row) {
  using Packs = UpdatePacks<Format, Gradient>;
  // The scalars are derived once per block, since most GPUs are slow in double precision.
  __shared__ Updater<Rule, Format, Gradient> shared;
  if (threadIdx.x == 0)
    shared = shared.of(row.work);
  __syncthreads();
  Updater<Rule, Format, Gradient> updater = shared;
  if constexpr (Encoded)
    updateEncoded(updater, row);
  else
    forEachPack<Packs::kLength>(
        row.work.count, row.blocks, row.aligned, [&](auto whole, int64_t first, int length) {
          Packs{}.template update<decltype(whole)::value, false>(updater, first, length);
        });
}

template <class Format, class Gradient, bool Encoded>
__global__ void __launch_bounds__(kUpdateThreads) updateKernel(const __grid_constant__ Rows<Update> all) {
  const Row<Update> &row = all.rows[blockIdx.y];
  const Update &work = row.work;
  if (blockIdx.x < row.blocks && (!work.stats || !work.stats->skip))
    AllRules::with(work.settings->kind,
                   [&](auto rule) { updateWith<decltype(rule), Format, Gradient, Encoded>(row); });
}

/// One pack per thread until the GPU is full, then a few, to spread the cost of the coefficients.
unsigned updateBlocks(int64_t count, int packLength) {
  constexpr int64_t kPlenty = 2048, kPacksPerThread = 4;
  const int64_t blocks = (count - 1) / (int64_t{kUpdateThreads} * packLength) + 1;
  return blocks <= kPlenty ? blocks : std::max(kPlenty, (blocks - 1) / kPacksPerThread + 1);
}

template <class Format, class Target> void launchCollect(const Collect *works, size_t count, void *stream) {
  using Source = typename Format::Weight;
  constexpr int kLength = kPackLength<Target>;
  const auto rowOf = [](const Collect &work) {
    const bool aligned = Pack<Source, kLength>::fits(work.source) && Pack<Target, kLength>::fits(work.target);
    return Row<Collect>{work, static_cast<unsigned>(partialCount(work.count)), aligned};
  };
  queueRows("collect", collectKernel<Source, Target, typename Format::Scalar, kLength>, works, count,
            kCollectThreads, stream, rowOf);
}

template <class Format, class Gradient> void launchUpdate(const Update *works, size_t count, void *stream) {
  using Packs = UpdatePacks<Format, Gradient>;
  constexpr bool kCanEncode = std::is_same_v<typename Format::Scalar, float>;
  const auto rowOf = [](const Update &work) {
    return Row<Update>{work, updateBlocks(work.count, Packs::kLength), Packs::fit(work)};
  };
  queueRows("update",
            works->encodesSlots ? updateKernel<Format, Gradient, kCanEncode>
                                : updateKernel<Format, Gradient, false>,
            works, count, kUpdateThreads, stream, rowOf);
}

} // namespace

void launch(const Collect *works, size_t count, void *stream) {
  withLayout(works->format, works->accumulate, [&](auto layout, auto target) {
    launchCollect<decltype(layout), decltype(target)>(works, count, stream);
  });
}

void launch(const Finish &work, void *stream) {
  queueKernel("finish", finishKernel, 1, kFinishThreads, stream, work);
}

void launch(const Update *works, size_t count, void *stream) {
  withLayout(works->format, works->wideGradient, [&](auto layout, auto gradient) {
    launchUpdate<decltype(layout), decltype(gradient)>(works, count, stream);
  });
}

} // namespace memopt::optimizer
