/// \file
/// What a call returns, found without running it on tensors of its own size.
#pragma once

#include "frontend/capture/Profile.h"

namespace memopt::frontend {

/// It has no workspace and no time. Empty if only the real kernel can tell.
std::optional<Profile> predictResults(const ir::Node &call);

} // namespace memopt::frontend
