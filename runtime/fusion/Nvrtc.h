/// \file
/// Compiles CUDA C++ with NVRTC, and keeps the results under `$XDG_CACHE_HOME/mem-opt/kernels`.
#pragma once

#include <string>

namespace memopt::fusion {

/// The machine code of `source` for a compute capability such as 90. Needs no GPU, and any thread may call
/// it. Throws `Failure` if NVRTC cannot be loaded or refuses.
std::string compileCuda(const std::string &source, int capability);

} // namespace memopt::fusion
