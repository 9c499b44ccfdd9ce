/// \file
/// The LibTorch plugin: with this library loaded, `torch::jit::load` gives a module that keeps its budget.
#pragma once

#include "memopt/memopt.h"

namespace memopt::api {

/// `plain`, with a forward that runs from the inference plan `plan`. Throws `Failure`.
torch::jit::Module asPlugin(const torch::jit::Module &plain, const std::string &plan);

/// Undoes `asPlugin`. Any other module comes back as it is, with no plan.
ModelFile fromPlugin(const torch::jit::Module &module);

} // namespace memopt::api
