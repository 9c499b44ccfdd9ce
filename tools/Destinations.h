/// \file
/// Keeps a command from writing one of its files over another.
#pragma once

#include "tools/Arguments.h"

namespace memopt::tool {

/// Throws `UsageError` if a file to write is also read or written under another flag.
void refuseSharedDestinations(const Arguments &arguments);

} // namespace memopt::tool
