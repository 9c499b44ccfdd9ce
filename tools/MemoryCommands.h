/// \file
/// The commands that only look at memory.
#pragma once

#include "memopt/memory.h"
#include "tools/Commands.h"

namespace memopt::tool {

/// Prints a summary, and returns the object for `--json`.
Json describeTrace(const MemoryTrace &trace);

Json runChunks(const Arguments &arguments);

} // namespace memopt::tool
