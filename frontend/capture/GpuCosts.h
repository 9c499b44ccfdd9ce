/// \file
/// What a call costs on a GPU that is known only by its data sheet. A kernel takes as long as its arithmetic
/// or its memory traffic does, whichever is longer, at fixed shares of the peak rates.
#pragma once

#include "ir/Graph.h"
#include "support/GpuSpec.h"

namespace memopt::frontend {

/// Without the launch. `call` has its results among its operands.
Seconds timeOnGpu(const ir::Node &call, const GpuSpec &gpu);

/// That of FlashAttention. Other kernels are taken to need none, which is wrong for cuDNN's convolutions.
Bytes workspaceOnGpu(const ir::Node &call);

} // namespace memopt::frontend
