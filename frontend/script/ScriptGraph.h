/// \file
/// A private copy of a TorchScript method, in the form that the interpreter runs under an `Interceptor`.
#pragma once

#include "frontend/Interceptor.h"

#include <torch/csrc/jit/ir/ir.h>

namespace memopt::frontend {

/// Joins two dotted paths, either of which may be empty.
std::string join(const std::string &path, const std::string &name);

/// Inlines every call, and marks where each submodule starts and ends. `path` is the block's own module.
void inlineCalls(torch::jit::Block *block, const std::string &path = {});

/// A trace bakes in its device, and holds its constant tensors there: moves both to the interceptor's.
/// Constants with no dimensions are mostly sizes, and stay on the host.
/// Returns whether the block now holds tensors that are only for this interceptor.
bool retarget(torch::jit::Block *block, Interceptor &interceptor);

} // namespace memopt::frontend
