/// \file
/// SIGINT and SIGTERM as a request to stop between steps.
#pragma once

namespace memopt::tool {

/// From now on the first of these signals is only noted, and a second one ends the process at once.
/// With `announce`, the first prints a line that says so.
void deferInterruptions(bool announce);

bool wasInterrupted();

} // namespace memopt::tool
