/// \file
/// A module whose forward hands the call to a *runner*, an object of a class that libmemopt registers. It
/// keeps the plain module's attributes, and its forward under another name.
#pragma once

#include <torch/csrc/jit/api/module.h>

namespace memopt::frontend {

inline constexpr const char *kRunnerAttribute = "memopt";
inline constexpr const char *kRunnerMethod = "run_within_budget"; ///< (module, tuple of inputs) -> result
inline constexpr const char *kPlainForward = "plain_forward";

/// The runner of a module in that form, or None.
c10::IValue runnerOf(const torch::jit::Module &module);

/// Both results share the argument's tensors and submodules.
torch::jit::Module withRunner(const torch::jit::Module &plain, const c10::IValue &runner);
torch::jit::Module withoutRunner(const torch::jit::Module &module);

} // namespace memopt::frontend
