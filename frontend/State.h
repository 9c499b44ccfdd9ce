/// \file
/// Decides how each of a model's tensors is stored: its working type, and its format if it is trained.
#pragma once

#include "frontend/Source.h"
#include "runtime/Store.h"

namespace memopt::frontend {

struct ModelTensor {
  runtime::StateTensor state;
  std::vector<std::string> names;
  bool requiresGrad = false; ///< As the user had it, even if nothing is trained.
  std::string overlaps;      ///< The name of a tensor that shared some of its memory, so neither may change.
};

/// Under mixed precision, `amp` is the type of the working copies of fp32 parameters with two or more
/// dimensions. Throws `Failure`.
std::vector<ModelTensor> describeState(std::vector<SourceTensor> tensors, std::optional<ir::DType> amp,
                                       bool train);

} // namespace memopt::frontend
