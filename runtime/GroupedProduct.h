/// \file
/// Grouped products whose groups must be known on the host. The source also registers the operators of
/// ir/ops/Experts.h.
#pragma once

#include "runtime/Operators.h"

namespace memopt::runtime {

/// Whether `call` is an `aten._grouped_mm` for which LibTorch multiplies one group at a time.
bool readsGroupsOnHost(const ir::Node &call);

/// Runs LibTorch's own loop, but a kernel brings the ends to the host. LibTorch's copy would queue behind
/// any offload that is under way, and hold the compute lane up for as long.
void multiplyGroups(Stack &stack);

} // namespace memopt::runtime
