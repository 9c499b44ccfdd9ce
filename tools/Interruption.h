/// \file
/// SIGINT and SIGTERM as a request to stop between steps.
#pragma once

namespace memopt::tool {

/// From now on the first of these signals is only noted, and a second one ends the process at once.
void deferInterruptions();

bool wasInterrupted();

} // namespace memopt::tool
