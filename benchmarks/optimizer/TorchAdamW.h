/// \file
/// The peer: PyTorch's fused CPU AdamW, behind plain pointers so that only one file includes LibTorch.
#pragma once

#include "runtime/optimizer/Kernels.h"

namespace memopt::optimizer {

void setTorchThreads(int threads);

/// Applies `work`, whose format must be F32, as update number `step`.
void runTorchAdamW(const Update &work, int step);

} // namespace memopt::optimizer
