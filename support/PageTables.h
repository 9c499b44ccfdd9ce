/// \file
/// The device memory that pinned host memory costs.
#pragma once

#include "support/Units.h"

#include <algorithm>

namespace memopt {

/// The driver maps each pinned page of 4 KiB with 8 bytes of device memory. The first 96 MiB of those count
/// as the CUDA context. The rest, which this returns, has to come out of the budget.
constexpr Bytes pageTablesFor(Bytes pinned) {
  constexpr int64_t kPinnedPerByte = 512, kInContext = 96 << 20;
  return {std::max<int64_t>(pinned.count / kPinnedPerByte - kInContext, 0)};
}

} // namespace memopt
