/// \file
/// Keeps LibTorch's host kernels on the calling thread. Where the optimizer's threads hold the cores, waiting
/// for OpenMP's takes many times as long as a small kernel does.
#pragma once

#include "support/Units.h"

#include <ATen/Parallel.h>

// LibTorch brings the OpenMP runtime, if it was built with one. Its own setter acts on the whole process.
extern "C" [[gnu::weak]] void omp_set_num_threads(int count);

namespace memopt::runtime {

class SerialKernels {
public:
  /// Does nothing if the kernels' tensors are larger than a few milliseconds' work.
  explicit SerialKernels(Bytes size) {
    if (omp_set_num_threads && size <= Bytes{32 << 20})
      omp_set_num_threads(1);
  }
  SerialKernels(const SerialKernels &) = delete;
  SerialKernels &operator=(const SerialKernels &) = delete;
  ~SerialKernels() {
    if (omp_set_num_threads)
      omp_set_num_threads(before);
  }

private:
  int before = at::get_num_threads();
};

} // namespace memopt::runtime
