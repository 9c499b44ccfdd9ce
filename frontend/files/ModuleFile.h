/// \file
/// TorchScript files, with or without a plan. Both functions throw `Failure`.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <string>

namespace memopt::frontend {

struct ModuleFile {
  torch::jit::Module module;
  std::string plan; ///< Empty for a plain module.
};

/// What `torch::jit::load` gives for the CPU, but with tensors that are mapped from the file and not read.
/// Also reads a `torch.export` archive. One from the meta device has lost its ties, so it is refused by
/// default.
ModuleFile readModule(const std::string &path, bool allowsMetaExport = false);

/// Replaces `path` atomically, even if `module` is mapped from it.
void writeModule(const torch::jit::Module &module, const std::string &path, const std::string &plan);

} // namespace memopt::frontend
