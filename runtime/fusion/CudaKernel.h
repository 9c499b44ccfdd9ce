/// \file
/// A fused program that is loaded on a GPU.
#pragma once

#include "runtime/fusion/CudaSource.h"
#include "runtime/fusion/Launch.h"

#include <memory>

namespace memopt::fusion {

/// Such as 90 for the GPU of that index.
int capabilityOf(int device);

/// It must outlive its launches, and any CUDA graph that has recorded one.
class CudaKernel {
public:
  /// `code` is `source`, compiled. Throws `Failure`.
  CudaKernel(CudaSource source, const std::string &code, int device);

  Bytes workspace() const { return source.workspace; }

  /// Queues it on LibTorch's current stream.
  void run(Launch &launch) const;

private:
  CudaSource source;
  int device;
  std::shared_ptr<void> loaded;
  void *main = nullptr, *finish = nullptr;
};

} // namespace memopt::fusion
