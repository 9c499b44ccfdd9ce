/// \file
/// A `torch.export` archive as a TorchScript module that needs nothing of mem-opt to be saved or run.
#pragma once

#include "frontend/files/Archive.h"

#include <torch/csrc/jit/api/module.h>

namespace memopt::frontend::exported {

/// An empty method of each submodule. A call says that the operators which follow are that module's.
inline constexpr const char *kModuleMark = "memopt_mark";

/// An attribute that only the `torch.autocast` objects of an exported program have. It is true if the region
/// names the device that the program was exported on, and so means whichever device it runs on.
inline constexpr const char *kFollowsDevice = "memopt_follows_device";

/// Tensors are mapped from the file. With `allowsMeta`, each that has no data is a placeholder, and
/// their ties are inferred, which is sure enough only for an estimate. Throws `Failure`.
torch::jit::Module readProgram(Archive &archive, const std::string &path, bool allowsMeta);

} // namespace memopt::frontend::exported
