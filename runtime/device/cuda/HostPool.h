/// \file
/// The CUDA backend's host memory. It is pinned for as long as the system allows, and pageable after that.
#pragma once

#include "runtime/device/cuda/Gpu.h"

#include <mutex>

namespace memopt::runtime {

/// Its blocks are zeroed, and may outlive it. Any thread may ask for one.
class HostPool {
public:
  HostPool(c10::DeviceIndex gpu, const GpuTraits &traits);

  /// Pinned memory if there is any left, and otherwise pageable memory.
  Memory allocate(Bytes size);

  /// Pinned memory that has the same address for the host and for kernels. Null if there is none left.
  Memory pin(Bytes size);

  /// Whether `address` lies in a block from `allocate` that is not pinned.
  bool isPageable(const void *address) const;

  Bytes pinnedBytes() const;

private:
  struct Blocks;

  Memory pinOrMap(Bytes size);
  Memory askDriver(Bytes size) const;

  c10::DeviceIndex gpu;
  GpuTraits traits;
  std::shared_ptr<Blocks> blocks;  ///< Shared with the blocks' deleters.
  std::recursive_mutex allocating; ///< Guards what follows.
  Memory slab;
  Bytes slabUsed;
  Memory reserve;
  /// How much was pinned when the driver first refused. `allocate` stays below it from then on.
  std::optional<Bytes> refusedAt;
};

} // namespace memopt::runtime
