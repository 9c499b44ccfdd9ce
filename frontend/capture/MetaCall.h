/// \file
/// What a call returns, from LibTorch's meta kernels, which need no memory.
#pragma once

#include "frontend/capture/Profiler.h"

namespace memopt::frontend {

/// The size of the largest tensor that a call which can be tiled may read or make. Zero for any other call.
Bytes boundOnTensors(const ir::Node &call);

/// It has no workspace and no time. Empty if there is no meta kernel, or that refuses the call or returns a
/// view.
std::optional<Profile> profileOnMeta(const ir::Node &call);

/// The same with `kernel`, which turns meta tensors on the stack into results, in place of LibTorch's.
std::optional<Profile> profileOnMeta(const ir::Node &call, llvm::function_ref<void(runtime::Stack &)> kernel);

} // namespace memopt::frontend
