/// \file
/// Finds the tensors that have elements in common. Views that only interleave in a storage have none.
#pragma once

#include "support/Units.h"

#include <ATen/core/Tensor.h>
#include <llvm/ADT/ArrayRef.h>

namespace memopt::frontend {

/// Where a tensor lies in a range of memory that it shares.
struct Overlap {
  size_t first = 0; ///< The index of the first tensor in that range.
  Bytes offset;
};

/// For each tensor, its place if it overlaps another one.
std::vector<std::optional<Overlap>> findOverlaps(llvm::ArrayRef<at::Tensor> tensors);

/// Equal for two lists of tensors that have the same types, shapes and strides, and overlap in the same way.
std::string describeLayout(llvm::ArrayRef<at::Tensor> tensors);

} // namespace memopt::frontend
