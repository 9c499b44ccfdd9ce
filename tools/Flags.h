/// \file
/// From the command line to the library's options.
#pragma once

#include "memopt/memopt.h"
#include "tools/Arguments.h"

namespace memopt::tool {

void chooseDevice(Backend &device, const Arguments &arguments);

/// `options`, overridden by each flag that was given. A process that is a rank joins the others here.
Options withFlags(Options options, const Arguments &arguments);

} // namespace memopt::tool
