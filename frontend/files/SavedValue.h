/// \file
/// The tensors, numbers and containers in a file from `torch.save`, or in a safetensors file.
#pragma once

#include <ATen/core/ivalue.h>

namespace memopt::frontend {

/// Whatever acts as a dict, a safetensors file included, becomes a dict, and a named tuple becomes a tuple.
/// Throws `Failure`, with `howToMake` as the hint if the file is of the wrong kind.
c10::IValue readSavedValue(const std::string &path, const std::string &howToMake);

} // namespace memopt::frontend
