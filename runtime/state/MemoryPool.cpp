#include "runtime/state/MemoryPool.h"

#include "support/Failure.h"
#include "support/Resources.h"
#include "support/Size.h"

#include <mutex>

namespace memopt::runtime {
namespace {

/// Host memory that a run takes besides its buffers: plans, bound calls, threads, CUDA graphs.
constexpr Bytes kHostOverhead{128 << 20};

/// The process and its plans are not of the same size in each run.
constexpr Bytes kSpreadBetweenRuns{16 << 20};

Bytes defaultBudget(const Device &device) {
  const Bytes largest = largestArena(device);
  // A desktop's memory grows as windows open, and under Windows the arena would then be paged out.
  return device.drivesDisplay() ? largest - std::min(Bytes{1 << 30}, Bytes{largest.count / 8}) : largest;
}

struct Pools {
  std::mutex mutex;
  std::vector<MemoryPool *> alive;
};

/// Never destroyed, since a model may live until the process ends.
Pools &pools() {
  static auto *const all = new Pools;
  return *all;
}

} // namespace

Bytes largestArena(const Device &device) {
  const Bytes free = device.freeMemory();
  return free - std::min(kLibraryRoom, Bytes{free.count / 4});
}

MemoryPool::MemoryPool(std::unique_ptr<Device> device, std::optional<int64_t> budget,
                       std::optional<int64_t> hostBudget, std::string hostAdvice)
    : backend(std::move(device)), deviceBudget(budget ? Bytes{*budget} : defaultBudget(*backend)),
      limit(std::min(deviceBudget,
                     backend->where().is_cpu() ? backend->totalMemory() : largestArena(*backend))),
      hostBudget(hostBudget), hostAdvice(std::move(hostAdvice)) {
  const std::scoped_lock lock(pools().mutex);
  pools().alive.push_back(this);
}

MemoryPool::~MemoryPool() {
  const std::scoped_lock lock(pools().mutex);
  std::erase(pools().alive, this);
}

void MemoryPool::fixAddress(const c10::Storage &storage) {
  if (!CacheMemory::isCache(storage) &&
      !Segment::isBlock(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()))
    return;
  const std::scoped_lock lock(pools().mutex);
  for (MemoryPool *pool : pools().alive) {
    if (!pool->heapMemory.holds(storage) && !pool->cacheMemory.holds(storage))
      continue;
    pool->cacheMemory.moveOut(storage);
    pool->heapMemory.noteExport(storage);
  }
}

Memory MemoryPool::allocateOnHost(Bytes size) const {
  const Bytes left = hostBudget ? Bytes{*hostBudget} - processMemory() : availableHostMemory();
  if (size > left)
    refuseHost(size - left);
  const Memory block = backend->allocatePinned(size);
  *unplanned += size.count;
  return {block.get(), [block, size, total = unplanned](std::byte *) { *total -= size.count; }};
}

void MemoryPool::replaceArena(Bytes size) {
  arenaMemory.reset();
  arenaBytes = {};
  const Bytes stranded = heapMemory.stranded();
  if (size > Bytes{} && stranded > Bytes{} && size + stranded > limit)
    throw Failure("a tensor that the model has kept from decoding cannot be moved, and holds " +
                      toString(stranded) + " of the budget",
                  "free what the model has kept, and have it keep tensors rather than their storages");
  cacheMemory.makeRoomFor(size + stranded);
  arenaMemory = backend->allocateArena(std::max(size, kAlignment));
  arenaBytes = size;
}

Memory MemoryPool::spillSpace(Bytes size) {
  if (size > spillBytes || !spill) {
    releaseSpillSpace();
    spill = backend->allocateHost(size);
    spillBytes = size;
  }
  return spill;
}

void MemoryPool::releaseSpillSpace() {
  spill.reset();
  spillBytes = {};
}

void MemoryPool::measureHostRoom() {
  room = freeHostMemory();
  unplannedWhenMeasured = *unplanned;
}

Bytes freeHostMemory(std::optional<int64_t> hostBudget) {
  return (hostBudget ? Bytes{*hostBudget} - processMemory() : Bytes{availableHostMemory().count / 100 * 97}) -
         kHostOverhead;
}

void MemoryPool::refuseHost(Bytes shortfall, Bytes resident) const {
  const std::string lack = " is at least " + toString(shortfall) +
                           " short of what this process, its libraries and all that is off the device take";
  const std::string ways = hostAdvice.empty() ? "" : "\nnote: " + hostAdvice;
  if (!hostBudget)
    throw ShortOfHost({"too little host memory: the machine" + lack + ways,
                       "raise --budget, free host memory, or train fewer parameters"},
                      shortfall + resident);
  throw ShortOfHost(
      {"too little host memory: the host budget of " + toString(Bytes{*hostBudget}) + lack + ways,
       "raise --host-budget to more than " + asBudget(Bytes{*hostBudget} + shortfall + kSpreadBetweenRuns) +
           ", or raise --budget"},
      shortfall + resident);
}

} // namespace memopt::runtime
