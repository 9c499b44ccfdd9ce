#include "runtime/device/cuda/HostPool.h"

#include "runtime/device/HostMemory.h"
#include "support/Parallel.h"

#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

namespace memopt::runtime {
namespace {

/// Pinning has a fixed cost, so small blocks share slabs of this size.
constexpr Bytes kPinnedSlab{2 << 20};

/// WSL2 caps pinned memory, and PyTorch needs some of it for `item()` and for data loaders. So this much is
/// held back there until the driver refuses a block, and is then released for them.
constexpr Bytes kPinnedReserve{128 << 20};

} // namespace

struct HostPool::Blocks {
  std::mutex mutex;
  Bytes pinned;
  std::map<const void *, const void *> pageable; ///< From each block's end to its start.
};

HostPool::HostPool(c10::DeviceIndex gpu, const GpuTraits &traits)
    : gpu(gpu), traits(traits), blocks(std::make_shared<Blocks>()) {}

Memory HostPool::allocate(Bytes size) {
  const std::scoped_lock lock(allocating);
  if (size * 4 > kPinnedSlab)
    return pinOrMap(size);
  if (!slab || slabUsed + aligned(size) > kPinnedSlab) {
    slab = pinOrMap(kPinnedSlab);
    slabUsed = {};
  }
  return {slab, slab.get() + std::exchange(slabUsed, slabUsed + aligned(size)).count};
}

Memory HostPool::pinOrMap(Bytes size) {
  if (!traits.registersHostMemory && !reserve && !refusedAt && pinnedBytes() + size > kPinnedReserve)
    reserve = askDriver(kPinnedReserve);
  if (!refusedAt || pinnedBytes() + size <= *refusedAt)
    if (Memory pinned = pin(size))
      return pinned;

  const Memory pages = mapPages(size);
  const std::scoped_lock lock(blocks->mutex);
  blocks->pageable[pages.get() + size.count] = pages.get();
  return {pages.get(), [pages, size, blocks = blocks](std::byte *start) {
            const std::scoped_lock erasing(blocks->mutex);
            blocks->pageable.erase(start + size.count);
          }};
}

Memory HostPool::pin(Bytes size) {
  const std::scoped_lock alone(allocating);
  if (traits.pinnedLimit && pinnedBytes() + size > *traits.pinnedLimit)
    return nullptr;
  Memory block = askDriver(size);
  if (!block) {
    refusedAt = refusedAt.value_or(std::max(pinnedBytes(), kPinnedReserve));
    reserve.reset();
    return nullptr;
  }
  const std::scoped_lock lock(blocks->mutex);
  blocks->pinned += size;
  return {block.get(), [block, size, blocks = blocks](std::byte *) {
            const std::scoped_lock counting(blocks->mutex);
            blocks->pinned -= size;
          }};
}

Memory HostPool::askDriver(Bytes size) const {
  const c10::cuda::CUDAGuard onGpu(gpu);
  if (traits.registersHostMemory) {
    // Huge pages that all cores have touched are pinned several times as fast as `cudaHostAlloc` does it.
    const Memory pages = mapPages(size);
    touchPages(pages.get(), size);
    if (cudaHostRegister(pages.get(), size.count, cudaHostRegisterMapped) == cudaSuccess)
      return {pages.get(), [pages, gpu = gpu](std::byte *start) {
                releaseOn(gpu, [start] { cudaHostUnregister(start); });
              }};
  } else if (void *address = nullptr;
             cudaHostAlloc(&address, size.count, cudaHostAllocMapped) == cudaSuccess) {
    // With unified addressing, this memory has one address on the host and on the GPU.
    auto *block = static_cast<std::byte *>(address);
    parallelFor(size.count, 1 << 20,
                [block](int64_t begin, int64_t end) { std::memset(block + begin, 0, end - begin); });
    return {block, [gpu = gpu](std::byte *start) { releaseOn(gpu, [start] { cudaFreeHost(start); }); }};
  }
  (void)cudaGetLastError();
  return nullptr;
}

bool HostPool::isPageable(const void *address) const {
  const std::scoped_lock lock(blocks->mutex);
  const auto block = blocks->pageable.upper_bound(address);
  return block != blocks->pageable.end() && !std::less<>()(address, block->second);
}

Bytes HostPool::pinnedBytes() const {
  const std::scoped_lock lock(blocks->mutex);
  return blocks->pinned;
}

} // namespace memopt::runtime
