/// \file
/// A fused program that is loaded on a GPU.
#pragma once

#include "runtime/fusion/CudaSource.h"
#include "runtime/fusion/Launch.h"

namespace memopt::fusion {

/// Such as 90 for the GPU of that index.
int capabilityOf(int device);

/// Its code stays loaded until the process ends, because a CUDA graph may hold on to it.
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
  void *main = nullptr, *finish = nullptr;
};

} // namespace memopt::fusion
