/// \file
/// Launches the kernels that are compiled ahead of time.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace memopt {

/// Takes the status from the launch itself: the thread's last error may be someone else's.
template <class... Arguments>
void queueKernel(const char *name, void (*kernel)(Arguments...), dim3 blocks, int threads, void *stream,
                 Arguments... arguments) {
  void *addresses[] = {&arguments...};
  const cudaError_t status =
      cudaLaunchKernel(kernel, blocks, dim3(threads), addresses, 0, static_cast<cudaStream_t>(stream));
  if (status == cudaSuccess)
    return;
  cudaGetLastError(); // The exception reports it; the next caller of CUDA should not find it again.
  const bool lacksCode =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
  throw std::runtime_error(
      std::string("cannot launch mem-opt's ") + name + " kernel: " + cudaGetErrorString(status) +
      (lacksCode ? "\nhint: build mem-opt again with this GPU in CMAKE_CUDA_ARCHITECTURES" : ""));
}

} // namespace memopt
