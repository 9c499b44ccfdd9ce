/// \file
/// Completes the calls that a pass has made or changed.
#pragma once

#include "frontend/capture/Profiler.h"
#include "memopt/options.h"

namespace memopt::compiler {

/// Gives each unmeasured call its kernel, allocations, workspace and time. Returns false if a kernel refuses
/// its call, or does not make the results that the graph expects.
bool measureCalls(ir::Graph &graph, frontend::Profiler &profiler, const Notice &notice);

} // namespace memopt::compiler
