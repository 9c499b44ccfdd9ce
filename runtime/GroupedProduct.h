/// \file
/// `aten._grouped_mm` where LibTorch multiplies one group at a time: in fp32 and fp16, and before Hopper.
#pragma once

#include "runtime/Operators.h"

namespace memopt::runtime {

/// Whether `call` is such a product, which needs the ends of its groups on the host.
bool readsGroupsOnHost(const ir::Node &call);

/// Runs LibTorch's own loop, but a kernel brings the ends to the host. LibTorch's copy would queue behind
/// any offload that is under way, and hold the compute lane up for as long.
void multiplyGroups(Stack &stack);

} // namespace memopt::runtime
