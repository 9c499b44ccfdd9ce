/// \file
/// A command's result for people. It is made from the JSON object, so the two cannot disagree.
#pragma once

#include "tools/Commands.h"

namespace memopt::tool {

/// Memory before and after, where the bytes went, and the step time; then the sweep, if there is one.
void printSummary(const Json &result);

} // namespace memopt::tool
