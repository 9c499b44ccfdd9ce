/// \file
/// Tensors whose data is a private mapping of a file.
#pragma once

#include <ATen/core/TensorBase.h>

namespace memopt::frontend {

/// If `tensor` is mapped from a file and unchanged, takes its pages out of the process's resident memory.
/// Reading it again brings them back.
void releasePages(const at::TensorBase &tensor);

} // namespace memopt::frontend
