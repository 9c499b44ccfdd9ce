/// \file
/// Decides where stock kernels allocate. The hook serves only the thread that is inside an
/// `AllocationScope`, and forwards every other allocation of the process to PyTorch's allocator.
#pragma once

#include "support/Units.h"

#include <c10/core/Allocator.h>

#include <map>

namespace memopt::runtime {

/// While one lives, it serves this thread's allocations on one type of device. Scopes do not nest.
class AllocationScope {
public:
  explicit AllocationScope(c10::Device device);
  AllocationScope(const AllocationScope &) = delete;
  AllocationScope &operator=(const AllocationScope &) = delete;
  virtual ~AllocationScope();

  /// `size` is never 0.
  virtual void *allocate(Bytes size) = 0;
  /// False if `address` is not from this scope.
  virtual bool release(void *address) = 0;

  /// The most that a library should take if it asks how much memory is free, as cuDNN does before it tries
  /// its algorithms.
  virtual Bytes roomForTrials() const { return {}; }

  /// The scope that must serve a request of `size` bytes, or null if PyTorch's allocator does.
  static AllocationScope *serving(c10::DeviceType type, size_t size);
  /// False unless `address` is from this thread's scope or from a `Segment`.
  static bool releaseIfOwned(void *address);
  c10::DataPtr allocateData(size_t size);

private:
  c10::Device device;
};

/// Puts the hook in front of the CPU allocator. Later calls do nothing.
void hookCpuAllocator();

/// Hands out aligned offsets, lowest first. The profiler sizes a kernel's workspace by running the same
/// requests through it that the executor later does.
class FirstFit {
public:
  Bytes take(Bytes size);
  bool give(Bytes offset) { return taken.erase(offset) > 0; }
  Bytes highWater() const { return highest; }

private:
  std::map<Bytes, Bytes> taken; ///< From start to end.
  Bytes highest;
};

} // namespace memopt::runtime
