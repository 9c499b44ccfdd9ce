/// \file
/// Gives a TorchScript module the changes that its forward has made to a model's copy of its state.
#pragma once

#include "engine/Session.h"

namespace memopt::engine {

/// Copies what has changed since the last time. Returns whether there was anything.
bool writeBack(Session &model, const torch::jit::Module &module);

} // namespace memopt::engine
