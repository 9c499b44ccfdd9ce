/// \file
/// From the command line to the library's options, and to the flags that a checkpoint keeps for `--resume`.
#pragma once

#include "memopt/memopt.h"
#include "support/GpuSpec.h"
#include "tools/Arguments.h"

namespace memopt::tool {

void chooseDevice(Backend &device, const Arguments &arguments);

/// `options`, overridden by each flag that was given. A process that is a rank joins the others here.
Options withFlags(Options options, const Arguments &arguments);

/// The text for `Model::saveCheckpoint`. `options` supplies the values that came from defaults or a stored
/// plan.
std::string flagsToSave(const Arguments &arguments, const Options &options);

/// Fills in the flags that `given` lacks from the checkpoint that `--resume` names, if there is one.
Arguments withSavedFlags(const Arguments &given);

/// The GPU that `optimize` is to estimate for, if `--machine` names a card or a file that describes one.
std::optional<GpuSpec> absentGpuOf(const Arguments &arguments);

} // namespace memopt::tool
